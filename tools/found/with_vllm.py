"""Plain torch.compile with vLLM's passes in the hook where vLLM puts them."""

import torch
from torch._inductor import config

from tests.cases import vllm_passes

PASSES = vllm_passes.load()


def compiled(program, name):
    def call(*args):
        hook = {"post_grad_custom_post_pass": PASSES[name], "fx_graph_cache": False}
        with config.patch(**hook, **vllm_passes.VLLM_CONFIG):
            return torch.compile(program)(*args)

    return call
