import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.passes import programs as p
from vkpass.passes.defunctionalize import Defunctionalize
from vkpass.passes.functionalize import Functionalize

both_wrappers = pytest.mark.parametrize("wrap", [p.v1, p.v2])


def calls_after(program, *args, mode="fake"):
    return p.calls(p.after(program, args or [p.grid()], Defunctionalize(), mode=mode))


@both_wrappers
def test_a_dead_operand_is_written_in_place(wrap):
    assert calls_after(lambda x: wrap(p.bump_and_report, x=x * 2)) == ["mul", "bump_and_report"]


@both_wrappers
def test_an_input_that_is_copied_back_is_written_in_place(wrap):
    def program(x):
        new = wrap(p.bump, x=wrap(p.bump, x=x)[1])[1]
        x.copy_(new)
        return new * 2

    assert calls_after(program) == ["bump", "bump", "mul"]


def read_later(x, wrap):
    y = x * 2
    return wrap(p.bump, x=y)[1] + y


def read_later_through_a_view(x, wrap):
    y = x * 2
    row = y[1]
    return wrap(p.bump, x=y)[1] + row


def input_not_copied_back(x, wrap):
    return wrap(p.bump, x=x.view(-1))[1] * 2


def input_copied_back_and_result_returned(x, wrap):
    new = wrap(p.bump, x=x)[1]
    x.copy_(new)
    return new


def input_overwritten_before_the_result_is_read(x, wrap):
    new = wrap(p.bump, x=x)[1]
    x.copy_(new * 5)
    return new * 2


def written_twice(x, wrap):
    y = x * 2
    return wrap(p.bump_both, a=y, b=y)[1:]


def written_and_read(x, wrap):
    y = x * 2
    return wrap(p.add_total, result=y, x=y[1])[1]


def slice_and_whole_returned(x, wrap):
    y = x * 2
    part = wrap(p.bump, x=y[:2])[1]
    return part, y.slice_scatter(part, 0, 0, 2)


def scattered_elsewhere(x, wrap):
    y = x * 2
    return y.slice_scatter(wrap(p.bump, x=y[:2])[1], 0, 2, 4)


def written_after_the_scatter(x, wrap):
    y = x * 2
    part = wrap(p.bump, x=y[:2])[1]
    whole = y.slice_scatter(part, 0, 0, 2)
    part.zero_()
    return whole


@both_wrappers
@pytest.mark.parametrize(
    "program",
    [
        read_later,
        read_later_through_a_view,
        input_not_copied_back,
        input_copied_back_and_result_returned,
        input_overwritten_before_the_result_is_read,
        written_twice,
        written_and_read,
        slice_and_whole_returned,
        scattered_elsewhere,
        written_after_the_scatter,
    ],
)
def test_a_copy_is_kept(program, wrap):
    names = calls_after(lambda x: program(x, wrap))
    assert {"clone", "empty"} & set(names)
    assert not any(name.startswith("auto_functionalized") for name in names)


@both_wrappers
def test_a_later_read_of_other_columns_needs_no_copy(wrap):
    def program(x):
        left, right = (x * 2).split(3, -1)
        return wrap(p.bump, x=left)[1] + right

    assert calls_after(program) == ["mul", "split", "bump", "add"]


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("of_input", [False, True])
def test_the_scatter_round_trip_goes(of_input, version, mode):
    def program(x):
        y = x if of_input else x * 2
        p.bump_both(*y.split([2, 4], -1))
        p.bump(y.t()[1:].unsqueeze(0)[:, 1])
        p.bump_all([y[0], y[2]], by=3.0)
        return y + 1

    gm = p.after(program, [p.grid()], Functionalize(version), Defunctionalize(), mode=mode)
    assert not [n for n in p.calls(gm) if n.endswith("scatter") or n in ("clone", "copy_", "copy")]


@both_wrappers
@pytest.mark.parametrize(
    "x", [p.grid(5, 8)[1:, 2:], p.grid(6, 4).t()], ids=["offset", "transposed"]
)
def test_a_copy_has_the_strides_of_the_original(x, wrap):
    names = calls_after(lambda x: wrap(p.bump, x=x)[1], x, mode="symbolic")
    assert "bump" in names


def test_a_copy_does_not_rely_on_the_traced_offset():
    x = p.grid(5, 8)[1:, 2:]
    gm = make_fx(lambda x: p.v1(p.bump, x=x)[1])(x)  # real tracing forgets the offset
    assert "bump" in p.calls(p.apply(gm, [x], Defunctionalize()))


def test_a_copy_keeps_the_gaps_that_a_later_view_reads():
    def program(x):
        new = p.v1(p.bump, x=x)[1]
        return new.slice_scatter(x[:1], 0, 0, 1).as_strided((9,), (1,), 1)

    assert "bump" in calls_after(program, p.grid(5, 8, start=1)[1:, 2:])


def test_a_wrapper_that_is_used_whole_stays():
    gm = p.trace(lambda x: p.v1(p.bump, x=x)[1], p.grid())
    wrapper = next(node for node in gm.graph.nodes if node.op == "call_function")
    gm.graph.output_node().args = (wrapper,)
    gm.recompile()
    assert p.calls(p.apply(gm, [p.grid()], Defunctionalize())) == ["auto_functionalized"]


def test_a_graph_with_no_wrapper_is_untouched():
    assert p.leaves_alone(Defunctionalize(), lambda x: x.slice_scatter(x[:2], 0, 0, 2), p.grid())


@pytest.mark.skipif(not hasattr(torch.Tag, "inplace"), reason="this torch has no such tags")
def test_ops_that_return_what_they_write():
    from torch._subclasses.functional_tensor import dispatch_functionalize

    def double(x, *, out):
        return out.copy_(x * 2)

    with torch.library._scoped_library("tagged_tests", "FRAGMENT") as library:
        library.define("bump_(Tensor(a!) x) -> Tensor(a!)", tags=[torch.Tag.inplace])
        library.define("double(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", tags=[torch.Tag.out])
        library.impl("bump_", lambda x: x.add_(1), "CompositeExplicitAutograd")
        library.impl("double", double, "CompositeExplicitAutograd")
        ops = torch.ops.tagged_tests

        def program(x):
            y = x + 1
            return ops.double(ops.bump_(y[1:]), out=torch.empty(3, 6)), y

        functional = p.trace(dispatch_functionalize(program), p.grid())
        assert p.calls(functional).count("auto_functionalized_v2") == 2
        names = set(p.calls(p.apply(functional, [p.grid()], Defunctionalize())))
    assert {"bump_", "double"} <= names
    assert not names & {"auto_functionalized_v2", "clone"}
