"""Ops that are made of collectives: vLLM's, those of `symm_mem`, and the user's own."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory

import vkpass
from tests.ranks.programs import (
    all_gather,
    all_reduce,
    becomes,
    calls,
    kinds,
    on_rows,
    reduce_scatter,
    world,
)

symm_mem = torch.ops.symm_mem


@pytest.fixture
def vllm():
    """vLLM's schemas, with no kernels, unless vLLM itself has defined them."""
    gathering = "(Tensor tensor, int dim, int world_size, str group_name) -> Tensor"
    fakes = {
        "all_reduce(Tensor tensor, str group_name) -> Tensor": lambda x, _: torch.empty_like(x),
        f"all_gather{gathering}": lambda x, dim, size, _: torch.cat([x] * size, dim),
        f"reduce_scatter{gathering}": lambda x, dim, size, _: (
            x.chunk(size, dim)[0].contiguous() + 0
        ),
    }
    with torch.library._scoped_library("vllm", "FRAGMENT") as library:
        for schema, fake in fakes.items():
            if not hasattr(torch.ops.vllm, name := schema.partition("(")[0]):
                library.define(schema)
                library.impl(name, fake, "Meta")
        yield torch.ops.vllm


def test_vllms_collectives(vllm):
    def verdict(gather_dim):
        def split(x):
            part = vllm.reduce_scatter(x, -1, 2, "tp:0")
            return vllm.all_gather(part, gather_dim, 2, "tp:0").reshape(6, 4)

        return vkpass.verify_ranks(on_rows(lambda x: vllm.all_reduce(x, "tp:0")), [becomes(split)])

    verdict(1).assert_ok()
    assert kinds(verdict(0)) == {"value"}


def with_weight(model):
    return lambda rank, world_size: (model, (torch.randn(6, 4), torch.randn(4, 3)))


def test_a_fused_product_meets_only_the_same_product():
    def fused(x, w):
        return symm_mem.fused_matmul_reduce_scatter(x, w, "sum", 0, world())

    def plain(x, w):
        return reduce_scatter(x @ w)

    vkpass.verify_ranks(with_weight(plain), [becomes(fused)]).assert_ok()
    mixed = becomes(lambda x, w: (fused if dist.get_rank() else plain)(x, w))
    assert kinds(vkpass.verify_ranks(with_weight(plain), [mixed])) == {"mismatched-calls"}


@pytest.mark.parametrize("scatters", [False, True], ids=["all_gather", "reduce_scatter"])
def test_a_fused_scaled_product(scatters):
    def build(rank, world_size):
        x, w = (torch.randn(16, 16).to(torch.float8_e4m3fn) for _ in range(2))
        return plain, (x, w.t(), torch.tensor(0.5), torch.rand(()))

    def plain(x, w, a, b):
        if scatters:
            return reduce_scatter(torch._scaled_mm(x, w, a, b, out_dtype=torch.float32))
        return torch._scaled_mm(all_gather(x), w, a, b, out_dtype=torch.float32)

    def fused(x, w, a, b):
        rest = None, None, torch.float32, False
        if scatters:
            op = symm_mem.fused_scaled_matmul_reduce_scatter
            return op(x, w, a, b, "sum", 0, 0, world(), [16, 16], *rest)
        op = symm_mem.fused_all_gather_scaled_matmul
        return op(x, [w], a, [b], 0, world(), *([each] for each in rest))[1][0]

    vkpass.verify_ranks(build, [becomes(fused)]).assert_ok()
    assert "value" in kinds(
        vkpass.verify_ranks(build, [becomes(lambda x, w, a, b: fused(x, w, a, a))])
    )


@pytest.mark.parametrize("name", ["one_shot_all_reduce", "two_shot_all_reduce_"])
def test_an_all_reduce_through_symmetric_memory(name):
    def replace(times):
        def rewrite(graph):
            start, wait = (n for n in graph.nodes if "c10d" in str(n.target))
            start.target = getattr(symm_mem, name).default
            wait.target, wait.args = torch.ops.aten.mul.Tensor, (start, times)

        return [rewrite]

    build = on_rows(lambda x: all_reduce(x + 1))
    vkpass.verify_ranks(build, replace(1)).assert_ok()
    assert kinds(vkpass.verify_ranks(build, replace(2))) == {"value"}


@torch.library.custom_op("rank_tests::in_python", mutates_args=("out",))
def in_python(out: torch.Tensor, x: torch.Tensor, doubled: bool) -> None:
    dist.all_reduce(total := x * (1 + doubled * dist.get_rank()))
    out.copy_(total)


@pytest.mark.parametrize("stage", ["aten", "functional"])
def test_a_custom_op_in_python_is_followed_into_its_collectives(stage):
    def model(x, doubled=False):
        in_python(out := torch.empty_like(x), x, doubled)
        return out

    vkpass.verify_ranks(on_rows(model), [becomes(all_reduce)], stage=stage).assert_ok()
    wrong = on_rows(lambda x: model(x, True))
    assert kinds(vkpass.verify_ranks(wrong, [becomes(all_reduce)], stage=stage)) == {"value"}


@torch.library.custom_op("rank_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor, reduces: bool, in_numpy: bool) -> torch.Tensor:
    result = torch.from_numpy(x.numpy() * 2) if in_numpy else x * 2
    if reduces and dist.is_initialized():
        dist.all_reduce(result)
    return result


doubled.register_fake(lambda x, *flags: torch.empty_like(x))


def test_an_op_may_communicate_in_one_call_and_not_in_another():
    build = on_rows(lambda x: doubled(doubled(x, False, False), True, False))
    vkpass.verify_ranks(build, [becomes(lambda x: all_reduce(x * 4))]).assert_ok()
    assert kinds(vkpass.verify_ranks(build, [becomes(lambda x: x * 4)])) == {"value"}


@pytest.mark.parametrize(("reduces", "verdict"), [(False, "tested"), (True, "unknown")])
def test_an_op_that_cannot_be_traced_must_stay_local_when_it_runs(reduces, verdict):
    build = on_rows(lambda x: doubled(x, reduces, True))
    assert vkpass.verify_ranks(build, [becomes(lambda x: x * 2)]).verdict == verdict


@torch.library.custom_op("rank_tests::on_a_gpu", mutates_args=(), device_types="cuda")
def on_a_gpu(x: torch.Tensor, group_name: str) -> torch.Tensor:
    raise NotImplementedError


on_a_gpu.register_fake(lambda x, group_name: torch.empty_like(x))


def test_a_reference_gives_a_collective_its_meaning():
    def verdict(meaning):
        references = {torch.ops.rank_tests.on_a_gpu: meaning} if meaning else None
        fuse = becomes(lambda x: on_a_gpu(x, world()))
        return vkpass.verify_ranks(on_rows(all_reduce), [fuse], references=references)

    assert verdict(None).verdict == "unknown"
    verdict(lambda x, group: all_gather(x).view(2, 6, 4).sum(0)).assert_ok()
    assert kinds(verdict(lambda x, group: all_reduce(x, "min"))) == {"value"}


def in_a_branch(x):
    group = world()
    return torch.cond(x.sum() > 0, lambda x: all_reduce(x, group=group), lambda x: x + 1, (x,))


def from_any_rank(x):
    if dist.get_rank():
        dist.send(x, 0)
    else:
        dist.group.WORLD.recv_anysource([x := x.clone()], 0).wait()
    return x


@pytest.mark.parametrize("program", [in_a_branch, from_any_rank])
def test_a_collective_that_cannot_be_followed_is_unknown(program):
    def sine_to_cosine(graph):
        for node in calls(graph, torch.ops.aten.sin):
            node.target = torch.ops.aten.cos.default

    report = vkpass.verify_ranks(on_rows(lambda x: program(x).sin()), [sine_to_cosine])
    assert report.verdict == "unknown"
