"""The passes on raw, wrapped and functional Triton nodes."""

import pytest
import torch

import vkpass
from tests.passes import programs as p
from vkpass.compat.core import TRITON_FUNCTIONAL
from vkpass.passes.cleanup import Cleanup
from vkpass.passes.defunctionalize import Defunctionalize
from vkpass.passes.functionalize import Functionalize
from vkpass.passes.wrap_triton import WrapTriton

triton = pytest.importorskip("triton")
tl = triton.language
as_node_kwargs = pytest.importorskip("vkpass.compat.triton_launches").as_node_kwargs

MUTATION, FUNCTIONAL = "triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional"


@triton.jit
def add_kernel(result, x, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(result + at, tl.load(result + at) + tl.load(x + at))


@triton.jit
def clear_through_table_kernel(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 0.0)


@pytest.fixture(autouse=True)
def _triton():
    with vkpass.cpu_triton():
        yield


def add_rows(x, y):
    add_kernel[(1,)](x[1], y, N=4)
    return y * 2


def test_a_launch_goes_to_its_functional_form_and_back():
    args = p.grid(), p.grid()
    gm = p.after(add_rows, args, Cleanup())
    assert p.calls(gm) == ["select", "raw_triton_launch", "mul"]
    assert p.calls(p.apply(gm, args, WrapTriton(), Cleanup())) == ["select", MUTATION, "mul"]
    functional = p.calls(p.apply(gm, args, Functionalize(), Cleanup()))
    assert functional == ["select", FUNCTIONAL, "select_scatter", "mul", "copy_"]
    assert p.calls(p.apply(gm, args, Defunctionalize(), Cleanup())) == ["select", MUTATION, "mul"]


@triton.jit
def add_to_every_other_kernel(result, x, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(result + 2 * at, tl.load(result + 2 * at) + tl.load(x + at))


def add_to_a_reshaped_row(x, y):
    add_kernel[(1,)](x[1].view(2, -1), y, N=4)
    return x * 2


def add_to_a_view_with_gaps(x, y):
    add_to_every_other_kernel[(1,)](x[1, ::2], y, N=2)
    return x * 2


@pytest.mark.parametrize("program", [add_to_a_reshaped_row, add_to_a_view_with_gaps])
def test_a_view_that_torch_has_functionalized_is_written_in_place(program):
    expect = [vkpass.absent("aten.select_scatter"), vkpass.absent("aten.copy_")]
    args = p.grid(), p.grid()
    vkpass.verify(program, args, [Defunctionalize()], stage="post_grad", expect=expect).assert_ok()


def test_a_result_that_is_addressed_by_its_offset_keeps_it():
    def program(x, y):
        launch = as_node_kwargs(add_kernel, (1,), ((x + 1)[1], y), {"N": 4})
        row = TRITON_FUNCTIONAL(**launch, tensors_to_clone=["result"])["result"]
        return row.as_strided((3,), (1,), 1) * 2

    assert FUNCTIONAL not in p.calls(p.after(program, [p.grid(), p.grid()], Defunctionalize()))


def test_an_unused_functional_launch_goes():
    gm = p.after(lambda x, y: add_rows(x + 1, y), [p.grid(), p.grid()], Functionalize(), Cleanup())
    assert p.calls(gm) == ["mul"]


def test_a_kernel_that_follows_addresses_keeps_the_inputs_in_place():
    def program(x, table):
        p.bump(x)
        clear_through_table_kernel[(1,)](table)
        return x * 2

    gm = p.trace(program, p.grid(), torch.zeros(1, dtype=torch.int64))
    for graph_pass in (WrapTriton(), Functionalize(), Cleanup()):
        graph_pass(gm.graph)
    assert p.calls(gm) == ["bump", MUTATION, "mul"]


def test_a_graph_with_no_launch_is_untouched():
    assert p.leaves_alone(WrapTriton(), p.bump, p.grid())
