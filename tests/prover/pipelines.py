"""Real passes, and the proof of each edit that they make. tools/bench_prover.py uses these too."""

import torch
from torch.fx.passes.dialect.common.cse_pass import CSEPass

from vkpass.compat import require
from vkpass.judging.trace import captured
from vkpass.options import Options
from vkpass.prover import prove

inductor_config = require("torch._inductor.config")
_post_grad = require("torch._inductor.fx_passes.post_grad")
_reinplace = require("torch._inductor.fx_passes.reinplace:reinplace_inplaceable_ops")
_updater = require("torch._inductor.fx_utils:FakeTensorUpdater")


def remove_noop_ops(graph):
    _post_grad.remove_noop_ops(graph)


def reorder_for_locality(graph):
    _post_grad.reorder_for_locality(graph)


def common_subexpressions(module: torch.fx.GraphModule):
    return CSEPass()(module) if _is_functional(module.graph) else None


def _is_functional(graph):
    return not any(node.is_impure() for node in graph.nodes if node.op == "call_function")


def dead_code(graph):
    graph.eliminate_dead_code()


def reinplace(module: torch.fx.GraphModule):
    try:
        updater = _updater(module)
    except AttributeError:  # older versions take the graph
        updater = _updater(module.graph)
    _reinplace(updater, module.graph)


def decompose_triton(graph):
    renamed = getattr(_post_grad, "decompose_user_kernel_wrapper_functional", None)
    (renamed or _post_grad.decompose_triton_kernel_wrapper_functional)(graph)


def decompose_auto_functionalized(graph):
    _post_grad.decompose_auto_functionalized(graph)


_TIDY = ["eliminate-noops", "cleanup"]

PIPELINES = {
    "shipped, from aten": (
        "aten",
        [*_TIDY, "wrap-triton", "functionalize", *_TIDY, "defunctionalize", *_TIDY],
    ),
    "shipped, post_grad": ("post_grad", ["defunctionalize", *_TIDY]),
    "Inductor": (
        "post_grad",
        [
            remove_noop_ops,
            common_subexpressions,
            dead_code,
            reorder_for_locality,
            reinplace,
            decompose_triton,
            decompose_auto_functionalized,
        ],
    ),
}


def edits(model, args, passes, **options):
    """Each edit that the passes make, with the example inputs of its graph."""
    with torch.no_grad(), captured(model, args, passes, Options.checked(**options)) as capture:
        return [
            (edit, graph.example)
            for graph in capture.graphs
            for edit in graph.history.edits
            if edit.fired
        ]


def proof_of(edit, example, **options):
    assert edit.crash is None, edit.crash.detail or edit.crash.message
    return prove(edit.before, edit.after, inputs=example.values, donated=example.donated, **options)
