"""The manual's examples run, its links resolve, and the README's figures match their sources."""

import importlib.util
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.cases.optional import need

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return BLOCK.findall(read(page))


def anchors(page):
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays inside the repository."""
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", read(page)))
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    if "from executorch" in read(page):
        need("executorch")
    # A real file, since Triton and Dynamo read the source of a function.
    path = tmp_path / f"page_{page.stem.replace('-', '_').lower()}.py"
    path.write_text("\n\n".join(blocks(page)), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    for name, test in list(vars(module).items()):
        if name.startswith("test_") and inspect.isfunction(test):
            wanted = inspect.signature(test).parameters
            if not hasattr(test, "pytestmark"):
                test(**{fixture: request.getfixturevalue(fixture) for fixture in wanted})


def test_the_readme_shows_what_its_example_prints(tmp_path, capsys):
    (example,) = blocks(README)
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"))
    shown = re.search(r"^```text\n(.*?)^```", read(README), re.MULTILINE | re.DOTALL)[1]
    assert capsys.readouterr().out.startswith(shown)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## What `tested` means\n```sh\n# comment\n```\n"
        "[a](#what-tested-means) [b](page.md#comment) [c](gone.md) [d](https://example.org)"
    )
    assert broken_links(page) == [("page.md", "comment"), ("gone.md", "")]


def test_the_index_links_to_every_page():
    index = DOCS / "index.md"
    linked = {path for path, _ in links(index)} | {index.resolve()}
    assert [name_of(page) for page in DOCS.rglob("*.md") if page.resolve() not in linked] == []


def test_every_kind_of_finding_is_explained():
    from vkpass.results import Kind

    findings = read(DOCS / "reference/findings.md")
    assert [kind for kind in Kind if f"`{kind}`" not in findings] == []


def test_the_figures_in_the_readme_follow_from_the_benchmarks():
    readme, benchmarks = read(README), read(DOCS / "reference/benchmarks.md")

    def numbers(pattern, text):
        found = [float(number.replace(",", "")) for number in re.findall(pattern, text)]
        assert found, pattern
        return found

    cases, refuted = re.search(r"(\d+) faulty passes, re-created.*?\| (\d+)\b", benchmarks).groups()
    assert f"| {refuted} of {cases}," in readme
    ratios = numbers(r"plain PyTorch \|.* ([\d.]+) \|\n", benchmarks)
    assert numbers(r"over (\d+) times faster", readme)[0] < min(ratios)
    proof = numbers(r"is proved in [\d.]+ to ([\d.]+) s", benchmarks)
    assert proof < numbers(r"Llama-70B.* under ([\d.]+) s", readme)
    assert numbers(r"([\d,]+) mutants", readme) == numbers(r"among ([\d,]+) mutants", benchmarks)


def test_the_readme_counts_the_faults_that_have_a_reproducer():
    files = {path for path, _ in links(DOCS / "reference/found.md") if path.parent.name == "found"}
    vllm = sum(path.name.startswith("vllm_") for path in files)
    assert re.search(
        rf"\| {len(files) - vllm} in Inductor [\d., or]+, {vllm} in vLLM", read(README)
    )
