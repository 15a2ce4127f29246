"""Each of vLLM's passes that needs no ROCm is ok where it fires, and its spoilt twin is refuted."""

import pytest
import torch
from vllm import distributed
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.model_executor.layers.layernorm import RMSNorm

import vkpass
from tests.cases.vllm_passes import real_pass
from tests.vllm.scenes import SCENES, changing, floats


class Spoilt(InductorPass):
    def __init__(self, sound, spoil):
        self.sound, self.spoil = sound, spoil

    def __call__(self, graph):
        self.sound(graph)
        self.spoil(graph)


@pytest.mark.parametrize("name", SCENES)
def test_the_pass_is_ok_and_its_spoilt_twin_is_refuted(name):
    scene = SCENES[name]
    with vkpass.vllm_context(**scene.settings) as config:
        program, args = scene.build(config)
        *earlier, sound = (
            each if callable(each) else real_pass(each)(config) for each in (*scene.earlier, name)
        )
        if name == "PostCleanupPass":
            sound.removes_dead_code = True
        options = {"stage": scene.stage, "shrink": False, "allow_unchanged": earlier}
        vkpass.verify(program, args, [*earlier, sound], **options).assert_ok()
        spoilt = Spoilt(sound, scene.spoil)
        with torch._inductor.config.patch(pre_grad_custom_pass=_instead_of(sound, scene)):
            report = vkpass.verify(program, args, [*earlier, spoilt], **options)
        assert report.steps[-1].verdict == "refuted", report


def _instead_of(sound, scene):
    """vkpass adds vLLM's pre-grad pass to a compile, unless the hook is taken."""
    return (lambda graph: None) if scene.stage == "pre_grad" else None


def test_the_all_reduce_fusion_is_ok_on_two_ranks_and_its_spoilt_twin_is_refuted():
    def build(rank, world_size):
        distributed.init_distributed_environment(world_size, rank)
        distributed.initialize_model_parallel(world_size)
        layer = RMSNorm(64)
        torch.manual_seed(0)
        (residual,) = floats((4, 64))
        torch.manual_seed(1 + rank)

        def program(x, residual):
            return layer(distributed.tensor_model_parallel_all_reduce(x * 2), residual + 1)

        return program, (*floats((4, 64)), residual)

    class OnEachRank(InductorPass):
        def __call__(self, graph):
            real_pass("AllReduceFusionPass")(config)(graph)

    with vkpass.vllm_context(custom_ops="all") as config:
        vkpass.verify_ranks(build, [OnEachRank()], stage="post_grad").assert_ok()
        spoilt = Spoilt(OnEachRank(), changing("fused_allreduce", "rms_eps", lambda node: 1e-2))
        assert vkpass.verify_ranks(build, [spoilt], stage="post_grad").verdict == "refuted"
