import ast
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import vkpass
from tests.reporting import examples, programs
from vkpass import UsageError
from vkpass.reporting import graphs
from vkpass.reporting.graphs import GRAPH_FORMATS, load_graph, render_graph
from vkpass.results.serial import to_plain

SAMPLE = Path(__file__).parent / "samples" / "v1" / "graph.json"
QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*"')

# Diffs each pair of files, and fails if that imports, compiles or unpickles anything.
READER = """
import json, sys
from vkpass import diff
from vkpass.reporting.graphs import load_graph
from vkpass.results.serial import to_plain

def compare(before, after):
    return to_plain(diff(load_graph(before), load_graph(after)))

warm_up, *paths = sys.argv[1:]
compare(warm_up, warm_up)
events = []
sys.addaudithook(lambda event, _: events.append(event))
diffs = [compare(*pair) for pair in zip(paths[::2], paths[1::2])]
assert "open" in events
assert not {"import", "compile", "exec", "pickle.find_class", "marshal.loads"} & set(events), events
print(json.dumps(diffs))
"""


def save(gm, path):
    path.write_text(render_graph(gm, "json"))
    return path


def triton_launch(variant):
    pytest.importorskip("triton")
    from vkpass.models.gated_layer_norm import build

    with vkpass.cpu_triton(), torch.no_grad():
        model, args = build(kernels="triton", bias=bool(variant))
        return make_fx(model)(*args)


@pytest.fixture(scope="module", params=[*programs.PROGRAMS, triton_launch])
def pair(request):
    return request.param(0), request.param(1)


def test_a_saved_graph_diffs_like_the_live_one(pair, tmp_path):
    before, after = pair
    old, new = (load_graph(save(gm, tmp_path / "graph.json")) for gm in pair)
    live = vkpass.diff(before, after)
    assert live
    assert vkpass.diff(old, new) == vkpass.diff(old, after) == vkpass.diff(before, new) == live
    assert not vkpass.diff(old, before)


def test_every_format_names_every_node(pair):
    gm = pair[0]
    parts = [part for part in gm.modules() if isinstance(part, torch.fx.GraphModule)]
    names = {node.name for part in parts for node in part.graph.nodes} - {"output"}
    for format in GRAPH_FORMATS:
        assert names <= set(re.findall(r"\w+", render_graph(gm, format))), format
    ast.parse(render_graph(gm, "code"))


def test_another_process_needs_no_ops_and_runs_nothing_from_the_files(tmp_path):
    pairs = [(build(0), build(1)) for build in [*programs.PROGRAMS, triton_launch]]
    paths = [save(gm, tmp_path / f"{at}.json") for at, gm in enumerate(sum(pairs, ()))]
    canary = tmp_path / "canary"
    hostile = json.loads(SAMPLE.read_text())
    for entry in hostile["graphs"][0]["entries"]:
        payload = f"open({str(canary)!r}, 'w')"
        entry.update(name=payload, value=payload, arguments=entry["arguments"] + payload)
        entry.update(op=entry["op"].replace("aten", "this"))  # a module that prints on import
    (tmp_path / "hostile.json").write_text(json.dumps(hostile))
    command = [sys.executable, "-c", READER, SAMPLE, *paths, SAMPLE, tmp_path / "hostile.json"]
    *diffs, last = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert diffs == [to_plain(vkpass.diff(*pair)) for pair in pairs]
    assert last["hunks"]
    assert not canary.exists()


def test_a_version_1_graph_still_matches_a_fresh_trace():
    """If this fails, the differ spells nodes in a new way, and users' saved graphs would differ."""
    assert not vkpass.diff(load_graph(SAMPLE), programs.sample(0))
    assert len(vkpass.diff(load_graph(SAMPLE), programs.sample(1)).hunks) == 1


def test_saving_is_repeatable():
    assert render_graph(programs.sample(0), "json") == render_graph(programs.sample(0), "json")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2 is newer"),
        (lambda text: text.replace("vkpass-graph", "vkpass-report"), "not a vkpass-graph file"),
        (lambda text: text.replace('"operands": [0]', '"operands": ["x"]'), "should be a"),
        (lambda text: text.replace('"operands": [0]', '"operands": [99]'), "does not come before"),
        (lambda text: text.replace('"subgraph": 1', '"subgraph": 7'), "subgraph that is missing"),
        (lambda text: text.replace("[0]", "[" * 10**5 + "]" * 10**5, 1), "nested too deeply"),
        (lambda text: text + " " * 2**20, "larger than the limit"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, spoil, cause):
    monkeypatch.setattr(graphs, "SIZE_LIMIT", 2**20)
    (tmp_path / "bad.json").write_text(spoil(SAMPLE.read_text()))
    with pytest.raises(UsageError, match=rf"bad\.json: .*{cause}"):
        load_graph(tmp_path / "bad.json")


def test_a_damaged_file_is_refused_or_diffed_but_never_crashes(tmp_path):
    rng, sound, refused = random.Random(0), load_graph(SAMPLE), 0
    values = [None, True, -1, 0, 1, 2, 1.5, "", "§", "output", "placeholder", [], [0], [1, 1], {}]
    for _ in range(400):
        document = json.loads(SAMPLE.read_text())
        listing = rng.choice(document["graphs"])
        victim = rng.choice([document, listing, *listing["entries"]])
        victim[rng.choice(list(victim))] = rng.choice(values)
        (tmp_path / "damaged.json").write_text(json.dumps(document))
        try:
            damaged = load_graph(tmp_path / "damaged.json")
        except UsageError:
            refused += 1
        else:
            assert vkpass.diff(sound, damaged).before == vkpass.diff(damaged, sound).after
    assert 100 < refused < 400


@pytest.mark.parametrize("text", [*examples.HOSTILE, '"]; x -> y; //', "a\nb\\"])
def test_users_text_stays_text_in_dot_and_code(text):
    plain, hostile = programs.custom_op(0), programs.custom_op(0, label=text)
    dot = render_graph(hostile, "dot")
    assert QUOTED.sub("", dot) == QUOTED.sub("", render_graph(plain, "dot"))
    assert not any("<" in label for label in QUOTED.findall(dot))
    tree = ast.parse(render_graph(hostile, "code"))
    assert text in [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    assert len(render_graph(hostile, "table").splitlines()) == len(hostile.graph.nodes) + 1


def test_dot_has_each_edge_and_marks_writes():
    dot = render_graph(programs.custom_op(0), "dot")
    assert re.findall(r"n0_(\d) -> n0_(\d)( \[)?", dot) == [
        ("0", "1", ""),
        ("1", "2", " ["),
        ("1", "3", ""),
    ]


def test_the_table_has_a_row_for_each_node():
    rows = render_graph(programs.signed_zero(1), "table").splitlines()
    assert re.split(r"\s{2,}", rows[2]) == ["add", "aten.add.Tensor", "f32[4, 6]", "x_1, -0.0"]


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(UsageError, match="code, table, dot, json"):
        render_graph(programs.constant(0), "svg")
