import functools

import pytest
import torch
from torch._inductor import custom_graph_pass, pattern_matcher
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import vkpass
from tests.rewriting import add_dead_clone, aten, kinds, randn, retarget, verify

spoil = retarget(aten.sin.default, aten.cos.default)


class GraphPass(custom_graph_pass.CustomGraphPass):
    def __call__(self, graph):
        spoil(graph)

    def uuid(self):
        return None


class InferenceAware(getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", GraphPass)):
    def __call__(self, graph, is_inference):
        if is_inference:
            spoil(graph)

    def uuid(self):
        return None


class ModulePass(custom_graph_pass.CustomGraphModulePass):
    def __call__(self, gm):
        spoil(gm.graph)

    def uuid(self):
        return None


class FxPass(PassBase):
    def call(self, gm):
        spoil(gm.graph)
        return PassResult(gm, True)


def annotated(gm: "GraphModule"):
    spoil(gm.graph)


def returns_new_module(gm: GraphModule):
    class Spoil(torch.fx.Transformer):
        def call_function(self, target, args, kwargs):
            target = aten.cos.default if target is aten.sin.default else target
            return super().call_function(target, args, kwargs)

    return Spoil(gm).transform()


patterns = pattern_matcher.PatternMatcherPass(pass_name="patterns")


@pattern_matcher.register_graph_pattern(
    pattern_matcher.CallFunction(aten.sin.default, pattern_matcher.Arg()), pass_dict=patterns
)
def _(match, x):
    match.replace_by_example(lambda x: x.cos(), [x])


CONVENTIONS = [
    (spoil, "retarget"),
    (functools.partial(spoil), "retarget"),
    (GraphPass(), "GraphPass"),
    (GraphPass, "GraphPass"),
    (InferenceAware(), "InferenceAware"),
    (ModulePass(), "ModulePass"),
    (FxPass(), "FxPass"),
    (PassManager([FxPass()]), "PassManager: FxPass"),
    (annotated, "annotated"),
    (returns_new_module, "returns_new_module"),
    (vkpass.on_module(lambda gm: spoil(gm.graph)), "<lambda>"),
    (patterns, "patterns"),
    (patterns.apply, "patterns"),
]


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
@pytest.mark.parametrize(("member", "name"), CONVENTIONS, ids=[name for _, name in CONVENTIONS])
def test_every_calling_convention_reaches_the_graph(member, name, stage):
    report = verify(lambda x: x.sin() + 1, (randn(4, 8),), [member], stage=stage)
    assert [(step.name, step.verdict) for step in report.steps] == [(name, "refuted")]


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_a_pattern_fires_with_no_weights(stage):
    args = (torch.empty(4, 8, device="meta"),)
    assert verify(lambda x: x.sin() + 1, args, [patterns], stage=stage).verdict == "refuted"


def check(*passes, **options):
    return verify(lambda x, y: x.sin() + y, (randn(4, 8), randn(8)), passes, **options)


def test_a_pass_that_raises_is_crashed_with_its_own_traceback_and_rolled_back():
    def half_done(graph):
        spoil(graph)
        raise KeyError("missing")

    report = check(half_done, add_dead_clone)
    crashed, later = report.steps
    assert crashed.verdict == "crashed" and later.verdict.clean and not report.findings
    assert 'raise KeyError("missing")' in crashed.findings[0].detail
    assert "vkpass/capture" not in crashed.findings[0].detail


def test_a_pass_that_wanted_the_module_is_told_so():
    assert "on_module" in check(lambda gm: gm.graph.lint()).steps[0].findings[0].message


def unsorted(graph):
    graph.output_node().prepend(graph.find_nodes(op="call_function", target=aten.sin.default)[0])


def cyclic(graph):
    sine = graph.find_nodes(op="call_function", target=aten.sin.default)[0]
    sine.args = (next(iter(sine.users)),)


def drops_an_input(graph):
    x, y = graph.find_nodes(op="placeholder")
    y.replace_all_uses_with(x)
    graph.erase_node(y)


def dangling_attribute(graph):
    with graph.inserting_before(graph.output_node()):
        graph.create_node("get_attr", "nothing")


@pytest.mark.parametrize("member", [unsorted, cyclic, drops_an_input, dangling_attribute])
def test_an_invalid_graph_is_crashed(member):
    report = check(member)
    assert report.verdict == "crashed" and kinds(report) == ["invalid-graph"]


def test_inductor_sorts_a_graph_after_its_hook():
    assert check(unsorted, stage="post_grad").verdict == "unchanged"
    assert check(cyclic, stage="post_grad").verdict == "crashed"


def test_an_edit_to_a_constant_is_seen():
    def double_constants(gm: GraphModule):
        for node in gm.graph.find_nodes(op="get_attr"):
            getattr(gm, node.target).mul_(2)

    def model(x):
        return x * torch.tensor([1.0, 2.0])

    assert verify(model, (randn(4, 2),), [double_constants]).verdict == "refuted"


def test_two_passes_of_one_name_must_each_fire():
    report = check(lambda graph: add_dead_clone(graph), lambda graph: None)
    assert report.never_fired == ["<lambda>#2"] and report.exit_code == 5


@pytest.mark.parametrize(
    ("passes", "message"),
    [(["defunctionalise"], "Did you mean 'defunctionalize'"), ([3], "callable"), ([], "empty")],
)
def test_a_bad_pass_is_a_usage_error(passes, message):
    with pytest.raises(vkpass.UsageError, match=message):
        check(*passes)
