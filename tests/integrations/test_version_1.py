"""What the first release wrote and offered must keep working. Never rewrite `samples/v1`.

Reports and saved graphs have their samples in `tests/reporting`.
"""

import inspect
import json
import runpy
import shutil
import unicodedata
from pathlib import Path

import pytest

import vkpass
from vkpass.integrations.cli import main

SAMPLES = Path(__file__).parent / "samples" / "v1"
MERGE = "ci suite.toml --merge shard-1.json shard-2.json"


@pytest.fixture
def stored(project, forked_workers):
    shutil.copytree(SAMPLES, project, dirs_exist_ok=True)


def test_a_stored_suite_is_held_to_a_stored_baseline(cli, stored, monkeypatch):
    same = cli("ci suite.toml --baseline vkpass-baseline.json")
    assert same.code == 0 and "new case" not in same.out and "vanished" not in same.out
    monkeypatch.setenv("CLONES", "1")
    assert cli("ci suite.toml --baseline vkpass-baseline.json").code == 1


def test_stored_shards_merge_into_the_stored_baseline(cli, stored):
    shard = Path("shard-2.json")  # as a tool on macOS may leave it
    text = json.dumps(json.loads(shard.read_bytes()), ensure_ascii=False)
    shard.write_text(unicodedata.normalize("NFD", text), "utf-8")
    assert cli(f"{MERGE} --update --baseline new.json").code == 0
    old, new = (json.loads(Path(p).read_bytes()) for p in ("vkpass-baseline.json", "new.json"))
    assert old["cases"] == new["cases"]


def test_a_merge_is_held_to_a_baseline_that_it_names(cli, stored):
    assert cli(f"{MERGE} --baseline vkpass-baseline.json").code == 0
    better = Path("vkpass-baseline.json").read_bytes().replace(b'"rewritten": ', b'"rewritten": 9')
    Path("better.json").write_bytes(better)
    assert cli(f"{MERGE} --baseline better.json").code == 1


def test_a_stored_reproducer_still_shows_its_fault(stored):
    Path("found").mkdir()
    module = runpy.run_path(shutil.copy("reproducer.py.txt", "found/test_stored.py"))
    with pytest.raises(AssertionError, match=r"refuted +subtract"):
        module["test_subtract_value"]()


def test_the_json_of_diff_keeps_its_keys(cli, stored):
    def keys(value, path=""):
        if isinstance(value, list):
            return {key for item in value for key in keys(item, path)}
        items = value.items() if isinstance(value, dict) else ()
        return {path}.union(*(keys(item, f"{path}/{key}") for key, item in items))

    now = cli("diff my_models.py:build -p my_passes.py:drop_clones --absent aten.clone --json -")
    assert keys(json.loads(Path("diff.json").read_bytes())) <= keys(json.loads(now.out))


def test_no_name_keyword_or_flag_has_gone():
    for name, *members in map(str.split, (SAMPLES / "interface.txt").read_text().splitlines()):
        if name.startswith("vkpass/"):
            command = main
            for word in name.split("/")[1:]:
                command = command.commands[word]
            offered = {flag for parameter in command.params for flag in parameter.opts}
        else:
            public = getattr(vkpass, name)
            offered = set(inspect.signature(public).parameters) if members else set()
        assert set(members) <= offered, name
