import pytest
import torch

from tests.passes import programs as p
from vkpass.passes.eliminate_noops import EliminateNoops

aten = torch.ops.aten


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "noop",
    [
        lambda x: x.view(x.shape),
        lambda x: aten.reshape(x, x.shape),
        lambda x: aten.slice(x, 0, 0, 2**63 - 1),
        lambda x: x.expand(-1, -1),
        lambda x: x.t().t(),
        lambda x: x.view(-1).unsqueeze(0).view(x.shape),
        lambda x: x.clone(),
        lambda x: x.to(x.dtype, copy=True),
        lambda x: aten.slice_scatter(x, x, 0),
    ],
)
def test_a_noop_goes(noop, mode):
    gm = p.after(lambda x: noop(x) * 2, [p.grid()], EliminateNoops(), mode=mode)
    assert [name for name in p.calls(gm) if not name.startswith("sym_")] == ["mul"]


def source_written_later(x):
    copy = x.clone()
    p.bump(x)
    return copy * 2


def copy_written(x):
    copy = x.clone()
    p.bump(copy[0])
    return copy * 2


def both_returned(x):
    y = x * 2
    return y[0], y.clone()


def both_given_to_one_op(x):
    y = x * 2
    return p.v1(p.add_total, result=y, x=y.clone())[1]


def view_of_a_tensor_transposed_in_place(x):
    y = x * 2
    view = y.view(4, 6)
    y.t_()
    return view + 1


@pytest.mark.parametrize(
    "program",
    [
        source_written_later,
        copy_written,
        both_returned,
        both_given_to_one_op,
        view_of_a_tensor_transposed_in_place,
        lambda x: x.clone()[0],
        lambda x: x.t().contiguous() * 2,
        lambda x: x[:, :3].clone() * 2,
        lambda x: x[:4, :4].t() * 2,
        lambda x: aten.slice_scatter(x, x.half(), 0) * 2,
        lambda x: aten.slice_scatter(x * 2, x, 0),
    ],
)
def test_what_can_be_noticed_stays(program):
    assert p.leaves_alone(EliminateNoops(), program, p.grid())


def test_a_copy_goes_if_its_source_is_written_only_after_its_last_use():
    def program(x):
        result = x.clone() * 2
        p.bump(x)
        return result

    assert p.calls(p.after(program, [p.grid()], EliminateNoops())) == ["mul", "bump"]


def test_of_two_returned_copies_one_goes():
    def program(x):
        y = x * 2
        return y.clone(), y.clone()

    assert p.calls(p.after(program, [p.grid()], EliminateNoops())) == ["mul", "clone"]


def test_a_bound_that_only_happens_to_cover_a_symbolic_size_stays():
    gm = p.after(lambda x: x[:16] * 2, [p.grid()], EliminateNoops(), mode="symbolic")
    size = next(iter(gm.graph.nodes)).meta["val"].shape[0]
    is_bounded = torch.fx.experimental.symbolic_shapes.statically_known_true(size <= 16)
    assert ("slice" in p.calls(gm)) != is_bounded


def test_copies_can_be_kept():
    assert p.leaves_alone(EliminateNoops(copies=False), lambda x: x.clone() * 2, p.grid())
