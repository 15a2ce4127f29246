"""Programs that unmodified passes from torch.fx, ExecuTorch and torchao get wrong.

    python -m tools.third_party_faults

Prints vkpass's verdict, and the difference that a plain run shows without vkpass.
"""

import sys
import warnings

import torch
from executorch.exir.program._program import _transform
from torch import nn
from torch.export import ExportedProgram

import vkpass
from tools.third_party_cases import CASES
from tools.third_party_programs import edge, exported, norm, of, traced, unlifted, weight


def scaled_addmm():
    def function(m, x):
        return torch.addmm(m.b, x, m.w.t(), beta=0.5, alpha=2)

    return of(function, 4, 8, w=weight(3, 8), b=weight(3))


def transposed_conv():
    layers = {"conv": nn.ConvTranspose2d(4, 4, 3), "norm": norm(4)}
    return of(lambda m, x: m.norm(m.conv(x)), 2, 4, 5, 5, **layers)


def shared_conv():
    layers = {"conv": nn.Conv2d(4, 4, 3), "norm": norm(4)}
    return of(lambda m, x: m.norm(m.conv(x)) + m.conv(x.sin()), 2, 4, 5, 5, **layers)


def scaled_add():
    return of(lambda m, x: torch.add(x, x.cos(), alpha=2), 4, 8)


def two_vectors():
    def function(m, x):
        return torch.matmul(m.a, x) * torch.matmul(m.b, x)

    return of(function, 8, 8, a=weight(8), b=weight(8))


def empty_double():
    return of(lambda m, x: torch.cat([x, x[:0].double(), x.sin()]), 4, 8)


def called(function, program):
    return function(program)


def on_graph(kind, program):
    return _transform(program, kind())


def built_around(kind, program):
    return _transform(program, kind(program))


def transformed(kind, module):
    return kind(module).transform()


FAULTS = {
    "torch:fuse": (traced, shared_conv, called),
    "torch:NormalizeOperators": (traced, scaled_add, transformed),
    "torch:merge_matmul": (traced, two_vectors, called),
    "executorch:AddmmToLinearTransform": (edge, scaled_addmm, on_graph),
    "executorch:ConvertToLinearPass": (edge, scaled_addmm, on_graph),
    "executorch:FuseBatchNormWithConvPass": (edge, transposed_conv, built_around),
    "executorch:PruneEmptyTensorsPass": (exported, empty_double, on_graph),
    "torchao:_fuse_conv_bn_": (unlifted, shared_conv, called),
}
"""For each pass: the form that it takes, the program, and how to call it without vkpass."""


def plain_difference(apply, function, model, args):
    def run(model):
        return (model.module() if isinstance(model, ExportedProgram) else model)(*args)

    expected = run(model)
    result = apply(function, model)
    try:
        torch.testing.assert_close(run(result or model), expected, rtol=1e-3, atol=1e-3)
    except (AssertionError, RuntimeError) as error:
        return " ".join(str(error).split())[:100]
    return None


def main():
    warnings.simplefilter("ignore")  # The passes warn of their own deprecated calls.
    agree = True
    for case in (case for case in CASES.values() if case.name in FAULTS):
        form, program, apply = FAULTS[case.name]
        torch.manual_seed(0)
        model, args = form(*program())
        verdict = vkpass.verify(model, args, [case.load()], stage="given").verdict
        difference = plain_difference(apply, case.load(), model, args)
        print(f"{case.name:38} {verdict:8} {difference or 'a plain run agrees'}", flush=True)
        agree &= (verdict == "refuted") == bool(difference)
    return not agree


if __name__ == "__main__":
    sys.exit(main())
