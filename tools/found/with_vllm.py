"""Plain torch.compile with vLLM's passes in the hook where vLLM puts them.

vkpass only makes vLLM load with no GPU here. It judges nothing.
"""

import torch
from torch._inductor import config

from tests.cases import vllm_passes

vllm_passes.real_pass("PostGradPassManager")  # This registers the ops that the programs call.


def compiled(program, name):
    from vllm.compilation.passes.inductor_pass import pass_context

    def call(*args):
        hook = {"post_grad_custom_post_pass": vllm_passes.load(name), "fx_graph_cache": False}
        with config.patch(**hook, **vllm_passes.VLLM_CONFIG), pass_context(None):
            return torch.compile(program)(*args)

    return call
