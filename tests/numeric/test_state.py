"""State outside the arguments is an input: it is redrawn and compared, under `verify`."""

from contextvars import ContextVar

import numpy
import pytest
import torch
from torch import nn
from torch.fx import GraphModule

import vkpass

aten = torch.ops.aten
STAGES = ["aten", "pre_grad", "post_grad"]

KEYS, VALUES, BIAS = torch.zeros(4, 8), torch.zeros(4, 8), torch.zeros(8)
CURRENT = ContextVar("CURRENT")
TABLES = {"bias": torch.zeros(8)}


def dropping(word):
    def drop(graph):
        for node in list(graph.nodes):
            if node.op.startswith("call") and word in str(node.target):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)

    return drop


class Biased(nn.Module):
    shared = torch.zeros(8)

    def __init__(self, find):
        super().__init__()
        self.find = find

    def forward(self, x):
        return x.sin().view(4, 8) + self.find(self)


def from_a_helper():
    return BIAS


@pytest.mark.parametrize(
    ("find", "name"),
    [
        (lambda self: self.shared, "Biased.shared"),
        (lambda self: TABLES["bias"], "TABLES['bias']"),
        (lambda self: CURRENT.get(), "CURRENT.value"),
        (lambda self: from_a_helper(), "BIAS"),
    ],
)
def test_a_tensor_from_outside_is_a_named_input_that_is_redrawn(find, name):
    CURRENT.set(torch.zeros(8))
    check = Biased(find), (torch.randn(4, 8),)
    report = vkpass.verify(*check, [dropping("add")], shrink=False)
    (finding,) = report.steps[0].findings
    assert finding.kind == "value" and finding.counterexample.described[1].startswith(name)
    assert vkpass.verify(*check, [dropping("view")]).ok
    assert vkpass.verify(*check, [dropping("add")], domains={name: (0, 0)}).ok


def test_two_global_caches_that_start_equal_are_not_one():
    class Attend(nn.Module):
        def forward(self, x):
            return x * KEYS + VALUES

    def read_keys_for_values(graph):
        (add,) = graph.find_nodes(op="call_function", target=aten.add.Tensor)
        add.args = (add.args[0], add.args[0].args[1])

    report = vkpass.verify(Attend(), (torch.randn(4, 8),), [read_keys_for_values], shrink=False)
    assert report.verdict == "refuted"


LAYERS = [nn.Linear(8, 8)]


def test_the_gradient_of_a_global_parameter_is_compared():
    def spoil_the_bias_gradient(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
            node.target = aten.mean.dim

    check = (lambda x: LAYERS[0](x)), (torch.randn(4, 8, requires_grad=True),)
    report = vkpass.verify(*check, [spoil_the_bias_gradient], backward=True, shrink=False)
    assert [finding.kind for finding in report.steps[1].findings] == ["gradient"]
    assert not report.findings and LAYERS[0].bias.grad is None


HIDDEN = torch.zeros(4, 8)
UNSEEN = torch.zeros(4, 8)


def storing_op(name, write):
    def store(key: torch.Tensor) -> torch.Tensor:
        write(key)
        return key.new_empty(0)

    op = torch.library.custom_op(f"test_state::{name}", store, mutates_args=())
    op.register_fake(lambda key: key.new_empty(0))
    return op


def write_unseen(key, array=UNSEEN.numpy()):  # noqa: B008
    """As a compiled kernel would, with no op on the tensor."""
    array[...] = key.numpy()


WRITES = {
    "in_place": lambda key: HIDDEN.copy_(key),
    "rebound": lambda key: TABLES.update(key=key.clone()),
    "unseen": write_unseen,
}
OPS = {how: [storing_op(f"{how}{n}", write) for n in (1, 2)] for how, write in WRITES.items()}


def fused_store(how, operand, **options):
    def fuse(graph):
        (node,) = (node for node in graph.nodes if f"{how}1" in str(node.target))
        node.target = getattr(torch.ops.test_state, f"{how}2").default
        node.args = (graph.find_nodes(op="placeholder")[operand],)

    def model(key, value):
        return OPS[how][0](key), key + value

    args = torch.randn(4, 8), torch.randn(4, 8)
    return vkpass.verify(model, args, [fuse], shrink=False, **options)


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
@pytest.mark.parametrize("how", ["in_place", "rebound"])
def test_an_op_that_replaces_a_stateful_one_has_to_store_the_same(how, stage):
    assert fused_store(how, 0, stage=stage).ok
    (step,) = fused_store(how, 1, stage=stage).steps
    assert [finding.kind for finding in step.findings] == ["mutation"]
    assert not HIDDEN.any() and "key" not in TABLES


def test_state_that_no_op_shows_has_to_be_declared():
    assert fused_store("unseen", 0, stateful=OPS["unseen"]).verdict == "unknown"
    UNSEEN.zero_()
    assert fused_store("unseen", 0, stateful=OPS["unseen"], state=[UNSEEN]).ok
    assert fused_store("unseen", 1, state={"cache": UNSEEN}).verdict == "refuted"
    assert not UNSEEN.any()


def test_state_should_be_tensors():
    with pytest.raises(vkpass.UsageError, match="state"):
        fused_store("unseen", 0, state=["cache"])


def test_an_op_and_the_graph_share_the_state_that_both_reach():
    def model(x):
        token = OPS["in_place"][0](x)
        return token, HIDDEN.clone() * 2

    def read_first(graph):
        (clone,) = graph.find_nodes(op="call_function", target=aten.clone.default)
        graph.find_nodes(op="placeholder")[-1].append(clone)

    check = model, (torch.randn(4, 8),)
    assert vkpass.verify(*check, [dropping("clone")]).ok
    assert vkpass.verify(*check, [read_first], shrink=False).verdict == "refuted"


def test_inputs_that_share_memory_through_numpy():
    def model(x, y):
        old = y.clone()
        x.add_(1)
        return old * 2

    def verdict(second):
        buffer = numpy.zeros((8, 8), dtype="float32")
        args = torch.from_numpy(buffer[:4]), torch.from_numpy(buffer[second])
        return vkpass.verify(model, args, [dropping("clone")], shrink=False).verdict

    assert (verdict(slice(2, 6)), verdict(slice(4, 8))) == ("refuted", "proved")


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_pass_that_edits_the_real_weights_is_unknown_and_undone(stage, rebinds):
    layer = nn.Linear(8, 8, bias=False)
    weight, values = layer.weight, layer.weight.detach().clone()

    def fold_scale(graph):
        if rebinds:
            layer.weight = nn.Parameter(values * 2)
        else:
            layer.weight.data.mul_(2)

    report = vkpass.verify(lambda x: layer(x) * 2, (torch.randn(4, 8),), [fold_scale], stage=stage)
    assert report.steps[0].verdict == "unknown" and not report.findings
    assert layer.weight is weight and torch.equal(weight, values)


class Replay(nn.Module):
    """Like a CUDA graph, it always returns the same memory."""

    def __init__(self):
        super().__init__()
        self.slot = None

    def forward(self, x):
        self.slot = torch.empty_like(x) if self.slot is None else self.slot
        return self.slot.copy_(x.sin())


@pytest.mark.parametrize(("copies", "verdict"), [(True, "tested"), (False, "refuted")])
def test_a_result_is_held_across_the_next_call(copies, verdict):
    def record(module: GraphModule):
        graph = torch.fx.Graph()
        result = graph.call_module("replay", (graph.placeholder("x"),))
        graph.output((graph.call_function(aten.clone.default, (result,)) if copies else result,))
        return GraphModule({"replay": Replay()}, graph)

    report = vkpass.verify(torch.sin, (torch.randn(4, 8),), [record], shrink=False)
    assert report.verdict == verdict


@pytest.mark.skipif(torch.__version__ < "2.12", reason="make_fx cannot trace a generator")
def test_a_generator_of_the_model_draws_the_same_numbers_on_both_sides():
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()

    def model(x):
        torch.rand(4, generator=generator)
        return x.clone() + torch.randn(4, generator=generator)

    def drop_the_first_draw(graph):
        graph.erase_node(next(node for node in graph.nodes if "rand.gen" in str(node.target)))

    assert vkpass.verify(model, (torch.randn(4),), [dropping("clone")]).ok
    assert vkpass.verify(model, (torch.randn(4),), [drop_the_first_draw]).verdict == "refuted"
    assert torch.equal(state, generator.get_state())


def test_gradients_count_before_autograd_if_an_argument_requires_one():
    check = (lambda x: x.detach() * x), (torch.randn(4, 8, requires_grad=True),)
    options = {"passes": [dropping("detach")], "shrink": False}
    assert vkpass.verify(*check, stage="pre_grad", **options).verdict == "refuted"
    for skipping in ({"stage": "pre_grad", "backward": False}, {"stage": "aten"}):
        report = vkpass.verify(*check, **skipping, **options)
        assert report.ok and report.notes
