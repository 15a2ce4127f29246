"""Verify real passes from torch, ExecuTorch and torchao, each beside a spoilt twin.

    python -m tools.third_party_passes [PART OF A NAME ...] [-v]

A pass should be ok and its twin refuted for its values.
Exits 0 if that holds for at least 90% of them.
"""

import argparse
import sys
import warnings
from collections import Counter

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

import vkpass
from tools.third_party_cases import CASES
from vkpass.capture.calling import resolve_passes


def spoilt(function, factor):
    """The pass, followed by an error in what it wrote: a weight, or else the result of a node."""
    (member,) = resolve_passes([function])

    def twin(model):
        program = model if isinstance(model, ExportedProgram) else None
        module = program.graph_module if program else model
        targets = Counter(node.target for node in module.graph.nodes)
        weights = [tensor.detach().clone() for tensor in _weights(model)]
        made = member.run_given(module, program, True)
        new = [t for t in _weights(made) if not any(_same(t, old) for old in weights)]
        new = [t for t in new if t.is_floating_point() and t.numel() > 1 and t.isfinite().all()]
        if new or not isinstance(made, GraphModule | ExportedProgram):
            (new or _weights(made))[-1].data.mul_(factor)
        else:
            _scale_a_result(getattr(made, "graph_module", made), targets, factor)
        return made

    return twin


def _weights(model):
    if isinstance(model, ExportedProgram):
        return [*model.state_dict.values(), *model.constants.values()]
    return list(model.parameters())


def _same(left, right):
    return left.shape == right.shape and torch.equal(left, right)


def _scale_a_result(module, old_targets, factor):
    def is_float(node):
        value = node.meta.get("val", torch.empty(()))
        is_tensor = isinstance(value, torch.Tensor) and value.is_floating_point()
        return node.op.startswith("call_") and node.users and is_tensor

    graph = module.graph
    nodes = [node for node in graph.nodes if is_float(node)]
    node = ([node for node in nodes if node.target not in old_targets] or nodes)[-1]
    with graph.inserting_after(node):
        scaled = graph.call_function(torch.ops.aten.mul.Scalar, (node, factor))
    scaled.meta.update(node.meta)
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)
    module.recompile()


def reports(case):
    """The report on the pass, and the one on its twin."""
    torch.manual_seed(0)
    model, args = case.build()
    twin = spoilt(case.load(), 1.001 if case.max_error is None else 1.5)
    options = {"stage": "given", "max_error": case.max_error}
    return [vkpass.verify(model, args, [each], **options) for each in (case.load(), twin)]


def is_caught(twin):
    """A twin that is refuted for another reason, such as an exception, does not count."""
    return any(f.kind == "value" and f.verdict == "refuted" for f in twin.all_findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("-v", "--verbose", action="store_true", help="print unexpected reports")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # The passes warn of their own deprecated calls.
    cases = [case for path, case in CASES.items() if any(n in path for n in options.names or [""])]
    right = 0
    for case in cases:
        try:
            sound, twin = reports(case)
        except vkpass.UsageError as error:
            print(f"{case.name:58} refused: {error}  <- wrong", flush=True)
            continue
        expected = sound.ok, is_caught(twin)
        right += all(expected)
        mark = "" if all(expected) else "  <- wrong"
        print(f"{case.name:58} {sound.steps[0].verdict:10} {twin.verdict}{mark}", flush=True)
        for report, as_expected in zip((sound, twin), expected, strict=True):
            if options.verbose and not as_expected:
                print(report)
    print(f"{right} of {len(cases)} passes got both verdicts right")
    return 0 if cases and right >= 0.9 * len(cases) else 1


if __name__ == "__main__":
    sys.exit(main())
