import codecs
import unicodedata
from pathlib import Path

import pytest

from tests.integrations.project import case
from vkpass import Report, UsageError
from vkpass.integrations.suite import config, shards
from vkpass.integrations.suite.config import find_suite, read_suite, select
from vkpass.reporting import write


def read(text, name="vkpass.toml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_suite(Path(name))


def test_a_matrix_and_a_fuzz_budget_expand_into_cases(project):
    extra = "matrix = { rows = [1, 2], dtype = ['torch.half'] }\nfuzz = { seconds = 5 }"
    cases = read("timeout = 9\n" + case("c", extra=extra)).cases
    assert [c.name for c in cases[:3]] == [
        "c[dtype=torch.half,rows=1]",
        "c[dtype=torch.half,rows=1][fuzz]",
        "c[dtype=torch.half,rows=2]",
    ]
    assert [(c.check, c.timeout) for c in cases[:2]] == [("verify", 9), ("fuzz", 14)]
    assert cases[2].arguments == {"rows": 2, "dtype": "torch.half"}


def test_bare_dotted_keys_are_names(project):
    [read_case] = read(case("c", extra="domains = { norm.weight = [0, 1] }")).cases
    assert read_case.options["domains"] == {"norm.weight": [0, 1]}


def test_pyproject_is_found_from_a_subfolder_and_paths_are_relative_to_it(project, monkeypatch):
    read("[project]\n" + case("c").replace("[[case", "[[tool.vkpass.case"), "pyproject.toml")
    (project / "sub").mkdir()
    monkeypatch.chdir("sub")
    suite = read_suite(find_suite(None))
    assert suite.cases[0].folder == project
    assert suite.baseline == project / "vkpass-baseline.json"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_other_editors_files_read_like_clean_ones(project, save):
    text = case("größe-模型")
    assert read(save(text)) == read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no [[case]]"),
        (case("c", extra="stge = 'aten'"), "case 'c': unknown key 'stge'; did you mean 'stage'"),
        (case("c").replace("[[case]]", "[[cases]]"), "did you mean 'case'"),
        (case("c").replace("[[case]]", "[case]"), "headed [[case]]"),
        (case("c") * 2, "duplicate case name 'c'"),
        (case("c") + case("c", extra="matrix = { rows = [1] }"), "duplicate case name 'c'"),
        (case("c", extra="matrix = { rows = [1, 1] }"), "duplicate case name 'c[rows=1]'"),
        (f"<<<<<<< HEAD\n{case('c')}=======\n>>>>>>> other\n", "merge-conflict"),
        (case("c")[:-8], "truncated"),
        (case("c", extra="stage = aten"), "line 5, column 9): 'stage = aten'"),
        ("version = 2\nnovelty = 1", "newer"),
        (case("c", extra="dynamic = 'false'"), "dynamic should be true or false"),
        (case("c", extra="stage = 'postgrad'"), "stage should be one of"),
        (case("c", extra="seed = true"), "seed should be"),
        (case("c", extra="timeout = nan"), "timeout should be"),
        (case("c", extra="matrix = { rows = [] }"), "matrix should be"),
        (case("c", extra="matrix.rows = [1]\narguments.rows = 1"), "in both"),
        (case("c", extra="known_failure = true"), "the reason"),
        (case("c", extra="waive = ['value']"), "table of reasons"),
        (case("c", extra="count = [{ op = 'aten.mm', afer = 1 }]"), "did you mean 'after'"),
        (case("c", extra="fuzz = { program = 1 }"), "did you mean 'programs'"),
        (case("c", extra="check = 'memory'"), "passes does not apply"),
        ("[[case]]\nname = 'c'\nmodel = 'silu-mul'", "no passes"),
        ("[[case]]\nmodel = 'silu-mul'", "case 1: the key 'name' is missing"),
        (case("c").replace("my_models", "gone"), "no such file: gone.py"),
        (case("c", extra="".join(f"matrix.a{n} = [1, 2]\n" for n in range(60))), "10,000 cases"),
        ("#" * (config.SIZE_LIMIT + 1), "4 MiB"),
        ("a = " + "[" * 10_000, "nested too deeply"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_suite_is_refused_with_the_file_and_the_cause(project, text, cause):
    with pytest.raises(UsageError) as error:
        read(text)
    assert str(error.value).startswith("vkpass.toml: ")
    assert cause in str(error.value)


@pytest.fixture
def cases(project):
    return read(case("c", extra=f"matrix = {{ rows = {list(range(10))} }}")).cases


def test_cases_are_chosen_by_part_of_their_name(cases):
    assert select(cases, ("c[rows=3]", "*=4?")) == cases[3:5]
    with pytest.raises(UsageError, match="no case matches 'other'"):
        select(cases, ("other",))


@pytest.mark.parametrize("total", [1, 3, 12])
def test_shards_split_a_suite_evenly(cases, total):
    parts = [shards.Shard(number + 1, total).cases(cases) for number in range(total)]
    assert sorted(c.name for part in parts for c in part) == sorted(c.name for c in cases)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("text", ["0/2", "3/2", "1", "1/0", "a/b", ""])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(UsageError, match="I/N"):
        shards.Shard.parse(text)


def test_merging_notices_missing_repeated_and_foreign_reports(cases):
    paths = [Path(f"{number}.json") for number in (1, 2, 3)]
    for number, path in enumerate(paths, 1):
        shard = shards.Shard(number, 3)
        reports = [Report("verify", member.name) for member in shard.cases(cases)]
        for report in reports:
            shard.mark(report)
        write(reports, "json", path)
    assert shards.merge(cases, paths[::-1]) == [Report("verify", c.name) for c in cases]
    lost = [report for report in shards.merge(cases, paths[::2]) if not report.ok]
    assert [r.name for r in lost] == [c.name for c in shards.Shard(2, 3).cases(cases)]
    assert "shard 2/3 is missing" in str(lost[0])
    with pytest.raises(UsageError, match=r"also in 1\.json"):
        shards.merge(cases, [*paths, paths[0]])
    with pytest.raises(UsageError, match="not in this suite"):
        shards.merge(cases[1:], paths)
