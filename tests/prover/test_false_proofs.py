"""The known ways to a false proof. Each has a pair that is refused, and a twin that is proved."""

import operator

import pytest
import torch

import vkpass
from tests.prover.pairs import (
    assert_proved,
    assert_refused,
    assumes,
    bypassing,
    calls,
    edited,
    matrix,
    traced,
)
from tests.prover.pipelines import inductor_config
from tests.prover.programs import bump, define, peek, rotate
from vkpass.compat.core import AUTO_FUNCTIONALIZED, AUTO_FUNCTIONALIZED_V2, CLONED_ARGUMENTS_KEY
from vkpass.ops.declarations import Declarations
from vkpass.prover import prove

aten = torch.ops.aten
_cache = {"value": 0.0}


def _remember(x):
    _cache["value"] = x.sum().item()
    return x.clone()


def _secretly_write(x):
    return x.add_(1).clone()


remember = define("remember(Tensor x) -> Tensor", _remember, torch.empty_like)
recall = define("recall(Tensor x) -> Tensor", lambda x: x + _cache["value"], torch.empty_like)
secretly_write = define("secretly_write(Tensor x) -> Tensor", _secretly_write, torch.empty_like)


def test_an_op_that_writes_over_its_own_input_is_another_call():
    def rotating(source):
        def step(x, y):
            rotate(x, source(x, y))
            return x + 1

        return step

    args = matrix(), matrix()
    copied, shared = rotating(lambda x, y: x.clone()), rotating(lambda x, y: x)
    assert_refused(copied, shared, *args, because="input x_1 may differ")
    assert_proved(rotating(lambda x, y: y.clone()), rotating(lambda x, y: y), *args)


@pytest.mark.parametrize(("end", "proved"), [(16, False), (2**63 - 1, True)])
def test_a_slice_that_only_the_traced_size_makes_whole_is_not_a_no_op(end, proved):
    before = traced(lambda x: aten.slice(x, 0, 0, end) * 2, matrix(8), dynamic=True)
    assert prove(before, edited(before, bypassing(aten.slice.Tensor))).proved == proved


def test_a_guard_that_only_the_new_graph_needs_ends_the_proof_and_stays_private():
    before = traced(lambda x, y: (x * 2, y * 2), matrix(8, 3), matrix(4, 6), dynamic=True)
    shapes = next(iter(before.graph.nodes)).meta["val"].fake_mode.shape_env
    guards, replacements = list(shapes.guards), dict(shapes.replacements)

    def add_view(graph):
        with graph.inserting_before(graph.output_node()):
            graph.call_function(aten.view.default, (next(iter(graph.nodes)), [24]))

    proof = prove(before, edited(before, add_view))
    assert not proof.proved and "holds only for sizes with" in proof.reason
    assert (shapes.guards, shapes.replacements) == (guards, replacements)


def test_the_guards_of_the_trace_are_listed():
    before = traced(lambda x: x.clone() * (2 if x.shape[0] > 3 else 3), matrix(8), dynamic=True)
    proof = prove(before, edited(before, bypassing(aten.clone.default)))
    assert proof.proved and assumes(proof, "dynamic sizes", "> 3")


@pytest.mark.parametrize("v2", [False, True])
@pytest.mark.parametrize("live", [False, True])
def test_reinplacing_is_read_from_the_metadata(v2, live):
    def step(x):
        old = x * 2
        new = old.clone()
        bump(new)
        return (new + old,) if live else (new,)

    with inductor_config.patch(enable_auto_functionalized_v2=v2):
        functional = vkpass.trace(step, (matrix(),), stage="post_grad")

    def reinplace(graph):
        bypassing(aten.clone.default)(graph)
        (node,) = calls(graph, AUTO_FUNCTIONALIZED_V2 if v2 else AUTO_FUNCTIONALIZED)
        node.meta[CLONED_ARGUMENTS_KEY] = []

    assert prove(functional, edited(functional, reinplace)).proved == (not live)


@pytest.mark.parametrize("part", [lambda x: x[:, :3], lambda x: x[2:]], ids=["strides", "offset"])
def test_a_custom_op_sees_the_strides_and_the_offset(part):
    packed = lambda x: part(x).clone()  # noqa: E731
    assert_refused(lambda x: peek(packed(x)), lambda x: peek(part(x)), matrix(), because="value")
    assert_proved(lambda x: packed(x).sin(), lambda x: part(x).sin(), matrix())


def _in_order(x):
    return remember(x), recall(x)


def _swapped(x):
    recalled = recall(x)
    return remember(x), recalled


def test_stateful_ops_keep_their_order():
    declarations = Declarations(stateful=(remember, "prover_programs.recall"))
    assert_refused(_in_order, _swapped, matrix(), declarations=declarations, because="stateful")
    assert_proved(_in_order, lambda x: _in_order(x.clone()), matrix(), declarations=declarations)


def test_purity_is_listed_by_name_when_the_proof_needs_it():
    moved = assert_proved(_in_order, _swapped, matrix())
    assert assumes(moved, "no state", "prover_programs.recall", "prover_programs.remember")
    dropped = assert_proved(lambda x: _in_order(x)[1], recall, matrix())
    assert assumes(dropped, "no state", "prover_programs.remember")
    drawn_first = assert_proved(
        lambda x: (recall(x), torch.rand(2))[::-1], lambda x: (torch.rand(2), recall(x)), matrix()
    )
    assert assumes(drawn_first, "no state", "prover_programs.recall")
    untouched = assert_proved(_in_order, lambda x: _in_order(x.clone()), matrix())
    assert not assumes(untouched, "no state")


def test_a_write_that_the_schema_hides_is_assumed_away_and_then_found_by_running():
    def step(x):
        return secretly_write(x.clone())

    proof = assert_proved(step, secretly_write, matrix())
    assert assumes(proof, "schemas", "prover_programs.secretly_write")
    report = vkpass.verify(step, (matrix(),), [bypassing(aten.clone.default)])
    assert report.steps[0].verdict == "refuted"


def test_inputs_share_memory_as_the_examples_do():
    def read_first(x, y):
        total = y * 2
        x.add_(1)
        return total

    def write_first(x, y):
        x.add_(1)
        return y * 2

    before, after = (traced(f, matrix(), matrix()) for f in (read_first, write_first))
    apart = prove(before, after, inputs=[matrix(), matrix()])
    assert apart.proved and assumes(apart, "share no memory")
    buffer = matrix(8)
    assert not prove(before, after, inputs=[buffer[:4], buffer[2:6]]).proved
    disjoint = prove(before, after, inputs=[buffer[:4], buffer[4:]])
    assert disjoint.proved and assumes(disjoint, "share memory only as x_1 and y_1")


def test_reshape_views_or_copies_as_the_traced_strides_decide():
    def graph_of(copy):
        graph = torch.fx.Graph()
        flat = graph.call_function(aten.reshape.default, (graph.placeholder("x"), [-1]))
        flat = graph.call_function(aten.clone.default, (flat,)) if copy else flat
        graph.output((graph.call_function(aten.add_.Tensor, (flat, 1)),))
        return graph

    assert not prove(graph_of(True), graph_of(False), inputs=[matrix()]).proved
    proof = prove(graph_of(True), graph_of(False), inputs=[matrix().t()])
    assert proof.proved and assumes(proof, "traced strides")


def test_random_values_depend_on_strides():
    def noise(x):
        return torch.randn_like(x).contiguous()

    assert_refused(lambda x: noise(x.contiguous()), noise, matrix().t(), because="random stream")
    assert_proved(lambda x: noise(x.clone()), noise, matrix().t())


def test_bitwise_equality_needs_equal_strides():
    pair = (lambda x: x.contiguous().sum(0), lambda x: x.sum(0))
    assert assumes(assert_proved(*pair, matrix().t()), "rounding")
    assert_refused(*pair, matrix().t(), exact=True, because="value of output 0")
    same = assert_proved(lambda x: x.clone().sum(0), pair[1], matrix().t(), exact=True)
    assert not assumes(same, "rounding")


def test_a_call_that_might_raise_may_be_removed_but_not_added():
    def with_lookup(x, index):
        x[index]
        return x * 2

    args = matrix(), torch.tensor([1])
    assert assumes(assert_proved(with_lookup, lambda x, index: x * 2, *args), "not have raised")
    assert_refused(lambda x, index: x * 2, with_lookup, *args, because="might raise")


@pytest.mark.parametrize(("old", "new"), [(2, 2.0), (1, True), (0.0, -0.0)])
def test_constants_that_python_calls_equal_are_told_apart(old, new):
    assert_refused(
        lambda x: torch.copysign(x, old),
        lambda x: torch.copysign(x, new),
        matrix(),
        because="value",
    )


def test_stale_metadata_is_not_believed():
    before = traced(lambda x: x.t().contiguous() * 2, matrix())
    after = edited(before, bypassing(aten.clone.default))
    assert calls(after.graph, aten.mul.Tensor)[0].meta["val"].is_contiguous()
    assert "layout of output 0" in prove(before, after).reason


def _list_graph(target):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    pieces = graph.call_function(operator.add, ([x], []))
    graph.call_function(target, (pieces, [x]))
    graph.output(graph.call_function(torch.cat, (pieces,)))
    return torch.fx.GraphModule({}, graph)


def test_a_list_that_is_extended_in_place_is_not_a_new_list():
    before, after = (_list_graph(target) for target in (operator.iadd, operator.add))
    assert (len(before(matrix())), len(after(matrix()))) == (8, 4)
    assert not prove(before, after, inputs=[matrix()]).proved


def test_an_operator_under_autocast_does_not_keep_its_dtype():
    def model(x):
        return aten.mm.default(x, x).float()

    before = vkpass.trace(model, (matrix(4, 4),), stage="pre_grad")

    def drop_the_cast(graph):
        (cast,) = graph.find_nodes(op="call_method", target="float")
        cast.replace_all_uses_with(cast.args[0])
        graph.erase_node(cast)

    after = edited(before, drop_the_cast)
    assert prove(before, after).proved
    with torch.autocast("cpu"):
        assert before(matrix(4, 4))[0].dtype != after(matrix(4, 4))[0].dtype
        assert not prove(before, after).proved
