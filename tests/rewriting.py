"""Small passes for tests."""

import functools

import torch

import vkpass

aten = torch.ops.aten

# Shrinking costs seconds for each refutation, and has tests of its own.
verify = functools.partial(vkpass.verify, shrink=False)


def retarget(old, new):
    def rewrite(graph):
        for node in graph.find_nodes(op="call_function", target=old):
            node.target = new

    rewrite.__name__ = "retarget"
    return rewrite


def add_dead_clone(graph):
    """Is always right. It always fires too, since a check that cannot fail reads the clone."""
    inputs = graph.find_nodes(op="placeholder")
    values = [node.meta.get("val", node.meta.get("example_value")) for node in inputs]
    tensor = next(n for n, v in zip(inputs, values, strict=True) if isinstance(v, torch.Tensor))
    with graph.inserting_before(graph.output_node()):
        clone = graph.call_function(aten.clone.default, (tensor,))
        graph.call_function(aten._assert_tensor_metadata.default, (clone,))


def rewritten(original, replacement, args, **options):
    """Verify the pass that swaps the whole graph of `original` for that of `replacement`."""
    wanted = {name: options[name] for name in ("dynamic",) if name in options}

    def swap(module: torch.fx.GraphModule):
        return traced

    traced = vkpass.trace(lambda *inputs: as_tuple(replacement(*inputs)), args, **wanted)
    return verify(lambda *inputs: as_tuple(original(*inputs)), args, [swap], **options)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def kinds(holder):
    """The kinds of the findings that count, of a step or of a whole report."""
    steps = getattr(holder, "steps", ())
    findings = [*(f for step in steps for f in step.findings), *holder.findings]
    return [finding.kind for finding in findings if finding.verdict]


def randn(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)
