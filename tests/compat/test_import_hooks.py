import importlib
import subprocess
import sys

from vkpass.compat.import_hooks import once_imported

LAZY_MATCHER = """
import sys, torch, vkpass
MATCHER, aten = "torch._inductor.pattern_matcher", torch.ops.aten

def idle(graph):
    pass

def lazy(graph):
    from torch._inductor import pattern_matcher as pm
    patterns = pm.PatternMatcherPass()

    @pm.register_graph_pattern(pm.CallFunction(aten.mul.Tensor, pm.Arg(), 1), pass_dict=patterns)
    def drop_times_one(match, x):
        match.output_node().replace_all_uses_with(x)
        match.erase_nodes()

    patterns.apply(graph)

model, args = lambda x: (x * 1).relu(), (torch.ones(2),)
vkpass.verify(model, args, [idle], allow_unchanged=True).assert_ok()
assert MATCHER not in sys.modules
report = vkpass.verify(model, args, [lazy])
assert report.ok and "drop_times_one" in str(report.steps[0].notes), report
"""


def test_the_callback_runs_once_the_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("ready = True")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    with once_imported("imported_late", seen.append):
        pass
    assert not seen and sys.meta_path == finders
    with once_imported("imported_late", seen.append), once_imported("imported_late", seen.append):
        module = importlib.import_module("imported_late")
    with once_imported("imported_late", seen.append):
        del sys.modules["imported_late"]
    assert seen == [module] * 3 and module.ready and sys.meta_path == finders


def test_verify_leaves_it_to_a_pass_to_import_the_pattern_matcher():
    subprocess.run([sys.executable, "-c", LAZY_MATCHER], check=True)
