"""Every ```python block of the manual runs, and so do the tests that it defines."""

import importlib.util
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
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
    (example,) = blocks(PAGES[0])
    (tmp_path / "example.py").write_text(example)
    runpy.run_path(str(tmp_path / "example.py"))
    shown = re.search(r"^```text\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL)[1]
    assert capsys.readouterr().out.startswith(shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]*)?\)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_in_the_readme_and_every_kind_of_finding_is_explained():
    from vkpass.results import Kind

    readme, findings = PAGES[0].read_text(), (ROOT / "docs/findings.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [kind for kind in Kind if f"`{kind}`" not in findings] == []
