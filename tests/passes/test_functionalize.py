import pytest
import torch

import vkpass
from tests.passes import programs as p
from vkpass.passes.functionalize import Functionalize

WRAPPER = {1: "auto_functionalized", 2: "auto_functionalized_v2"}

both_versions = pytest.mark.parametrize("version", [1, 2])


@both_versions
def test_a_mutated_input_is_copied_back_and_is_still_what_is_returned(version):
    def program(x):
        p.bump(x)
        return x, x[1], x * 2

    gm = p.after(program, [p.grid()], Functionalize(version))
    assert p.calls(gm) == [WRAPPER[version], "select", "mul", "copy_"]
    assert p.leaves_alone(Functionalize(version), gm, p.grid())


@pytest.mark.parametrize(("version", "scatters"), [(1, 2), (2, 0)])
def test_slices_of_one_tensor(version, scatters):
    def program(x):
        y = x * 2
        p.bump_both(*y.split([2, 4], -1))
        return y

    gm = p.after(program, [p.grid()], Functionalize(version), mode="symbolic")
    assert p.calls(gm).count("slice_scatter") == scatters
    assert "bump_both" not in p.calls(gm)


@pytest.mark.parametrize("use_v2", [False, True])
def test_the_default_version_is_inductors(use_v2):
    from torch._inductor import config

    with config.patch(enable_auto_functionalized_v2=use_v2):
        gm = p.after(p.bump, [p.grid()], Functionalize())
    assert p.calls(gm) == [WRAPPER[1 + use_v2], "copy_"]


@both_versions
@pytest.mark.parametrize(
    "write",
    [
        lambda y, x: y.t()[1].add_(x[:, 0].double()),
        lambda y, x: y.add_(x.t().contiguous().t()),
        lambda y, x: y.add_(y),
        lambda y, x: y.lt_(x),
        lambda y, x: y.uniform_(),
        lambda y, x: y.view(torch.int32).bitwise_and_(-2),
        lambda y, x: y.diagonal().zero_(),
        lambda y, x: y.view(2, 2, 6).permute(2, 0, 1).unbind(1)[1].fill_(3),
        lambda y, x: y.index_put_((torch.tensor([1]),), x[:1]),
        lambda y, x: torch.mul(x, 2, out=y),
        lambda y, x: torch._foreach_add_([y[:1], y[1:]], 1),
        lambda y, x: p.bump_all([y[0], y[1]], y[3], by=2.0),
        lambda y, x: p.bump_all([y]),
        lambda y, x: p.bump_and_report(y[1:])[1].add_(1),
    ],
)
def test_no_write_is_left(write, version):
    def program(x):
        y = x + 1
        early = y[:2]
        return write(y, x), early, y

    gm = p.after(program, [p.grid()], Functionalize(version))
    schemas = (getattr(node.target, "_schema", None) for node in gm.graph.nodes)
    assert not any(schema.is_mutable for schema in schemas if schema)


@both_versions
@pytest.mark.parametrize(
    "program",
    [
        lambda x: x * 2,
        lambda x: p.add_total(x, x),
        lambda x: p.bump_both(x[:3], x[2:]),
        lambda x: (x + 1).t_(),
        lambda x: x[:, ::2].normal_(),
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: torch.nn.functional.batch_norm(x, x[0] + 1, x[1] + 1, training=True),
    ],
)
def test_what_has_no_safe_functional_form_stays(program, version):
    assert p.leaves_alone(Functionalize(version), program, p.grid())


def test_writes_around_a_cond():
    def program(x):
        y = x + 1
        p.bump(y)
        z = torch.cond(x.sum() > 0, lambda y: y.cos(), lambda y: y.sin(), (y,))
        p.bump(z)
        return z

    assert "bump" not in p.calls(p.after(program, [p.grid()], Functionalize()))


def test_a_sparse_tensor_is_left_alone():
    def program(x):
        y = x + 1
        p.bump(y)
        return x.to_sparse().mul_(2).to_dense() + y

    names = p.calls(p.after(program, [p.grid()], Functionalize(), mode="real"))
    assert "mul_" in names and "bump" not in names


def test_inputs_that_share_memory_stay_in_place():
    x = p.grid()
    assert p.leaves_alone(Functionalize(), lambda a, b: (p.bump(a), b * 2), x[:3], x[1:])


def test_an_unknown_version_is_refused():
    with pytest.raises(vkpass.UsageError, match="version must be 1, 2 or None"):
        Functionalize(3)
