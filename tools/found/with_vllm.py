"""Plain torch.compile with vLLM's passes in the hook where vLLM puts them.

vkpass only makes vLLM load with no GPU here. It judges nothing.
"""

import torch
from torch._inductor import config as inductor

import vkpass
from tests.cases import vllm_passes

vllm_passes.real_pass("PostGradPassManager")  # This registers the ops that the programs call.


def worker():
    return vkpass.vllm_context(custom_ops="all")


def compiled(program, names, config=None):
    from vllm.compilation.passes.inductor_pass import pass_context

    before_autograd = vllm_passes.real_pass("VllmIRInplaceFunctionalizationPass")

    def call(*args):
        hook = {"post_grad_custom_post_pass": call.hook, "fx_graph_cache": False}
        if config:
            hook["pre_grad_custom_pass"] = before_autograd(config)
        with inductor.patch(**hook, **vllm_passes.VLLM_CONFIG), pass_context(None):
            return torch.compile(program)(*args)

    call.hook = vllm_passes.built(names, config or vllm_passes.config())
    return call


def split(ops):
    """A backend that only splits the graph at these ops."""
    from vllm.compilation.backends import split_graph

    return lambda module, _: split_graph(module, ops)[0]
