import importlib
import sys

import pytest

from vkpass import UsageError
from vkpass.integrations.specs import load


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_file_imports_its_siblings_and_stays_importable(project):
    write(project, {"a/sib.py": "N = 3", "a/own.py": "from sib import N\ndef f(): return N"})
    function = load("a/own.py:f", "pass", project)
    assert function() == 3
    assert importlib.import_module(function.__module__).f is function


def test_a_file_runs_once_however_it_is_reached(project):
    write(project, {"my_ops.py": "token = object()", "user.py": "from my_ops import token"})
    (project / "sub").mkdir()
    specs = ["user.py:token", "my_ops.py:token", "my_ops:token", "sub/../my_ops.py:token"]
    specs += [f"{project}/my_ops.py:token", ".\\my_ops.py:token"]
    assert len({load(spec, "pass", project) for spec in specs}) == 1


def test_namesakes_in_two_folders_keep_their_own_siblings(project):
    own = "import sib\ndef f():\n    import sib as late\n    return sib.token, late.token"
    for folder in "ab":
        write(project / folder, {"own.py": own, "sib.py": f"token = [{folder!r}]"})
    a, b, a_again, b_again = (load(f"{folder}/own.py:f", "pass", project)() for folder in "abab")
    assert (a, b) == ((["a"], ["a"]), (["b"], ["b"]))
    assert a_again[0] is a_again[1] is a[0]
    assert b_again[0] is b[0]


def test_a_sibling_hides_the_projects_namesake_only_from_its_own_folder(project):
    own = "from sib import token"
    write(project, {"sib.py": "token = ['top']", "b/sib.py": "token = ['b']", "c/sib/data": ""})
    write(project, {f"{folder}/own.py": own for folder in "abc"})
    a, b, c = (load(f"{folder}/own.py:token", "pass", project) for folder in "abc")
    assert (a, b) == (["top"], ["b"])
    assert c is a


def test_dynamo_finds_the_globals_of_each_namesake(project):
    import torch

    own = "from sib import scale\ndef f(x): return scale(x)"
    for folder, factor in (("a", 2), ("b", 3)):
        sibling = f"FACTOR = {factor}\ndef scale(x): return x * FACTOR"
        write(project / folder, {"own.py": own, "sib.py": sibling})
        function = load(f"{folder}/own.py:f", "model", project)
        compiled = torch.compile(function, backend="eager", fullgraph=True)
        assert compiled(torch.ones(())) == factor


def test_a_file_in_a_package_can_import_relatively(project):
    write(project / "pack", {"__init__.py": "", "sib.py": "N = 1", "own.py": "from .sib import N"})
    assert load("pack/own.py:N", "pass", project) == 1
    assert "pack.own" in sys.modules


@pytest.mark.parametrize("name", ["json.py", "my-model.v2.py", "modèle.py"])
def test_any_file_name_loads_and_hides_no_loaded_module(project, name):
    before = sys.modules["json"]
    write(project, {name: "from dataclasses import dataclass\n@dataclass\nclass C:\n    n: 'int'"})
    assert load(f"{name}:C", "pass", project)(1).n == 1
    assert sys.modules["json"] is before


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("gone.py:f", "no such file: gone.py"),
        ("gone.py", "no such file: gone.py"),
        ("my_passes.py", "write file.py:name"),
        ("my_passes.py:", "write file.py:name"),
        ("my_passes.py:drop_clone", "did you mean 'drop_clones'"),
        ("clean-up", "did you mean 'cleanup'"),
        ("no_such.module:f", "No module named 'no_such'"),
        ("notes.txt/x:f", "neither a .py file nor a module"),
        ("broken.py:f", r"ZeroDivisionError.*\n.*broken.py:2: 1 / 0"),
        ("typo.py:f", r"SyntaxError.*\n.*typo.py:1: def f\(:"),
        ("quits.py:f", "SystemExit"),
    ],
)
def test_a_bad_spec_names_its_cause(project, spec, message):
    write(project, {"broken.py": "f = 1\n1 / 0", "typo.py": "def f(:", "quits.py": "exit(0)"})
    for _ in range(2):  # a half-run module must not be found the second time
        with pytest.raises(UsageError, match=message):
            load(spec, "pass", project)
