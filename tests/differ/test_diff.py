import copy
import json
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, symbolic_trace

import vkpass
from tests.differ.programs import aten, random_program, scale_into, shuffled, traced
from vkpass.differ import Outline, diff, outline, view
from vkpass.results.serial import from_plain, to_plain


def ops(nodes):
    return [node.op for node in nodes]


@pytest.mark.parametrize("seed", range(60))
def test_names_and_order_make_no_difference(seed):
    program = random_program(seed)
    assert not diff(program, shuffled(program, seed))


@pytest.mark.parametrize("seed", range(60))
def test_a_moved_edge_that_changes_the_result_is_noticed(seed):
    rng, program = random.Random(seed), random_program(seed)
    inputs = torch.randn(2, 4, generator=torch.Generator().manual_seed(seed))
    while True:
        mutant = shuffled(program, seed)
        nodes = list(mutant.graph.nodes)
        user = rng.choice([node for node in nodes if node.all_input_nodes])
        user.replace_input_with(user.all_input_nodes[0], rng.choice(nodes[: nodes.index(user)]))
        mutant.recompile()
        if not all(map(torch.equal, program(*inputs), mutant(*inputs))):
            break
    assert diff(program, mutant)


def test_a_changed_constant_is_one_line_however_much_follows_it():
    def model(eps):
        return traced(lambda x: (x + eps).rsqrt().sin().cos().tanh() * x)

    (hunk,) = diff(model(1e-5), model(1e-6)).hunks
    assert [node.text for node in hunk.before] == ["add = aten.add.Tensor(x_1, 1e-05)"]
    assert [node.text for node in hunk.after] == ["add = aten.add.Tensor(x_1, 1e-06)"]


@pytest.mark.parametrize(("one", "other"), [(1, 1.0), (1, True), (0.0, -0.0)])
def test_constants_that_python_calls_equal_still_differ(one, other):
    assert diff(traced(lambda x: x * one), traced(lambda x: x * other))


def test_swapped_operands_are_a_change():
    (hunk,) = diff(traced(lambda x, y: x - y), traced(lambda x, y: y - x)).hunks
    assert ops(hunk.before) == ops(hunk.after) == ["aten.sub.Tensor"]


def test_swapped_outputs_are_a_change():
    assert diff(traced(lambda x: (x.sin(), x.cos())), traced(lambda x: (x.cos(), x.sin())))


def test_keywords_and_spelt_out_defaults_make_no_difference():
    before = traced(lambda x, y: x + y)
    after = copy.deepcopy(before)
    (add,) = after.graph.find_nodes(op="call_function", target=aten.add.Tensor)
    add.args, add.kwargs = (), {"other": add.args[1], "self": add.args[0], "alpha": 1}
    assert not diff(before, after)


def test_a_removal_shows_the_node_that_was_rewired():
    (hunk,) = diff(traced(lambda x: x.clone().sin()), traced(lambda x: x.sin())).hunks
    assert ops(hunk.before) == ["aten.clone.default", "aten.sin.default"]
    assert ops(hunk.after) == ["aten.sin.default"]


def in_order(*steps):
    def program(x, y):
        results = {step: step(x, y) for step in steps}
        return [results[step] for step in sorted(steps, key=id) if results[step] is not None]

    return program


def _drop(value):
    return None


ORDERS = {
    "two writes": (lambda x, y: _drop(x.add_(1)), lambda x, y: _drop(x[0].mul_(2)), True),
    "a read and a write": (lambda x, y: x.sin(), lambda x, y: _drop(x[0].mul_(2)), True),
    "a custom write": (lambda x, y: x.sin(), lambda x, y: scale_into(x, y), True),
    "two draws": (lambda x, y: torch.rand_like(x), lambda x, y: torch.randn_like(y), True),
    "separate writes": (lambda x, y: _drop(x.add_(1)), lambda x, y: _drop(y.mul_(2)), False),
    "a view and a write": (lambda x, y: x.t(), lambda x, y: scale_into(x, y), False),
    "a draw and a read": (lambda x, y: torch.rand_like(x), lambda x, y: y.sin(), False),
}


@pytest.mark.parametrize("capture", [traced, symbolic_trace])
@pytest.mark.parametrize("case", ORDERS)
def test_order_matters_only_between_nodes_that_depend_on_it(case, capture):
    first, second, matters = ORDERS[case]
    assert bool(diff(capture(in_order(first, second)), capture(in_order(second, first)))) == matters


def test_writes_to_inputs_that_share_memory_keep_their_order():
    first, second, _ = ORDERS["separate writes"]
    base = torch.ones(4, 4)
    graphs = [traced(in_order(*s), base, base.t()) for s in ((first, second), (second, first))]
    assert diff(*graphs)


def test_a_lost_write_that_nothing_reads_is_noticed():
    def writes(x, y):
        scale_into(y, x)
        return x.sin()

    (hunk,) = diff(traced(writes), traced(lambda x, y: x.sin())).hunks
    assert (ops(hunk.before), hunk.after) == (["differ_test.scale_into.default"], [])


def test_changes_that_repeat_share_a_hunk_though_a_residual_links_them():
    def stack(update):
        def model(x, residual, *weights):
            for weight in weights:
                x, residual = update(x @ weight, residual)
            return x, residual

        return traced(model, *torch.ones(8, 4, 4).clone().unbind())

    def plain(x, residual):
        total = x + residual
        return total.sigmoid(), total

    def rewritten(x, residual):
        total = x - residual.neg()
        return (total * 0.5).tanh() * 0.5 + 0.5, total

    (hunk,) = diff(stack(plain), stack(rewritten)).hunks
    assert (hunk.repeats, len(hunk.places), len(hunk.before)) == (6, 6, 2)


def test_changes_along_a_chain_with_no_weights_stay_apart():
    def chain(op):
        def model(x):
            for _ in range(4):
                x = op(x.sin().cos())
            return x.relu()

        return traced(model)

    (hunk,) = diff(chain(torch.exp), chain(torch.expm1)).hunks
    assert (hunk.repeats, ops(hunk.before)) == (4, ["aten.exp.default"])


def test_a_change_inside_a_branch_is_found_and_counted():
    def model(branch):
        return traced(lambda x: torch.cond(x.sum() > 0, branch, lambda t: t.cos(), (x,)))

    result = diff(model(lambda t: t.sin()), model(lambda t: t.tanh()))
    assert result.delta == {"aten.sin.default": -1, "aten.tanh.default": 1}
    assert [hunk.places for hunk in result.hunks] == [["true_graph_0: sin"]]


def test_tensor_constants_are_compared_by_their_contents():
    def model(value):
        return traced(lambda x: x + torch.tensor([value, 2.0, 3.0, 4.0]))

    assert not diff(model(1.0), model(1.0))
    assert diff(model(1.0), model(1.5))


def test_a_graph_that_has_lost_its_module_equals_its_original():
    module = traced(lambda x: x + torch.tensor([1.0, 2.0, 3.0, 4.0]))
    assert not diff(copy.deepcopy(module.graph), module.graph)


def test_labels_before_autograd_are_public_names():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 4)

        def forward(self, x):
            return torch.add(F.silu(self.linear(x)), F.gelu(x)).relu_() * 2

    module = symbolic_trace(Model())
    assert set(diff(module, module).before) == {
        "nn.Linear",
        "torch.nn.functional.silu",
        "torch.nn.functional.gelu",
        "torch.add",
        "Tensor.relu_",
        "operator.mul",
    }


def test_two_functions_with_one_name_differ():
    def calling(function):
        graph = Graph()
        graph.output(graph.call_function(function, (graph.placeholder("x"),)))
        return graph

    assert diff(calling(lambda x: x + 1), calling(lambda x: x + 2))


@pytest.mark.parametrize("v2", [False, True])
def test_counts_tell_wrapped_from_in_place_and_see_implied_clones(v2):
    def model(x):
        out = torch.empty_like(x)
        scale_into(out, x)
        return out

    with torch._inductor.config.patch(enable_auto_functionalized_v2=v2):
        functional = traced(model, functional=True)
    result = diff(traced(model), functional)
    wrapper = "auto_functionalized_v2" if v2 else "auto_functionalized"
    assert result.delta["differ_test.scale_into.default"] == -1
    assert result.delta[f"{wrapper}(differ_test.scale_into.default)"] == 1
    assert (result.copies_before, result.copies_after) == (0, 1)

    reinplaced = copy.deepcopy(functional)
    (node,) = [n for n in reinplaced.graph.nodes if n.name == wrapper]
    node.meta["only_clone_these_tensors"] = []
    result = diff(functional, reinplaced)
    assert result
    assert (result.copies_before, result.copies_after) == (1, 0)


def test_copies_are_clones_copies_and_scatters():
    module = traced(lambda x, y: y.copy_(x.clone().slice_scatter(x[:2], 0, 2, 4)).sin())
    assert diff(module, module).copies_after == 3


def test_a_stored_outline_gives_the_same_diff():
    before, after = random_program(1), random_program(2)
    stored = from_plain(Outline, json.loads(json.dumps(to_plain(outline(before)))), "graph")
    stored.check()
    assert diff(stored, after) == diff(before, after)
    assert not diff(stored, before)


def test_a_damaged_outline_is_refused():
    stored = outline(traced(lambda x: x.sin()))
    stored.graphs[0].entries[1].operands = [7]
    with pytest.raises(vkpass.UsageError, match="sin uses a node"):
        stored.check()


def test_a_deep_graph_needs_no_recursion():
    def chain(op):
        graph = Graph()
        value = graph.placeholder("x")
        for _ in range(5000):
            value = graph.call_function(op, (value,))
        graph.output(value)
        return graph

    (hunk,) = diff(chain(operator.neg), chain(operator.pos)).hunks
    assert len(hunk.before) == len(hunk.after) == 5000


def test_a_view_describes_its_node():
    node = list(traced(lambda x, y: torch.add(x, y, alpha=2)).graph.nodes)[2]
    shown = view(node)
    assert shown.text == "add = aten.add.Tensor(x_1, y_1, alpha=2)"
    assert (shown.inputs, shown.value) == (["x_1", "y_1"], "f32[4, 4]")


def test_something_that_is_not_a_graph_is_refused():
    with pytest.raises(vkpass.UsageError, match="after should be a GraphModule or a Graph"):
        diff(GraphModule({}, Graph()), torch.nn.ReLU())
