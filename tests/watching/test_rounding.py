"""Rounding flips decisions in generated code. That is no fault, and it excuses none."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.judging.test_judge import Function
from vkpass.capture.edit import Edit
from vkpass.judging.judge import Judge
from vkpass.numeric.inputs.recipes import TrialKind
from vkpass.numeric.settings import Budget, Contract
from vkpass.options import Options
from vkpass.values.example import Example
from vkpass.watching.rounding import CodeSettings


def verdict(eager, compiled, *args):
    module = make_fx(lambda *inputs: [eager(*inputs)], tracing_mode="fake")(*args)
    judge = Judge(CodeSettings(Options(), Contract(), Budget(trials=[TrialKind.GIVEN])))
    example = Example(args, [f"x{i}" for i in range(len(args))])
    return judge(Edit("code", "forward", module, module), example, Function(compiled)).verdict


def gradient_in_tf32(grid):
    """Each `grid` rounds the operands differently, and so flips other ReLUs."""

    def product(a, b):
        return ((a * grid).half().float() / grid) @ ((b * grid).half().float() / grid)

    def gradient(x, first, second, upstream):
        hidden = product(x, first).relu()
        return product((upstream * (product(hidden, second) > 0)).T, hidden)

    return gradient


@pytest.mark.parametrize("seed", range(3))
def test_other_flipped_relus_raise_no_alarm(seed):
    torch.manual_seed(seed)
    weights = torch.randn(128, 128) / 10, torch.randn(128, 256) / 10
    args = torch.randn(512, 128), *weights, torch.randn(512, 256)
    assert verdict(gradient_in_tf32(1), gradient_in_tf32(1.37), *args) == "tested"


def codebook(x, codes):
    return codes[(x @ codes.T).argmax(-1)]


def top_activations(x, weight):
    y = x @ weight.T
    return y * (y >= y.topk(8).values[:, -1:])


@pytest.mark.parametrize(
    ("eager", "rows", "factor"),
    [(codebook, 1024, -3), (codebook, 8, 0), (top_activations, 8, 1.25)],
)
def test_a_flip_in_eager_mode_excuses_no_wrong_rows(eager, rows, factor):
    def compiled(*args):
        result = eager(*args)
        result[-rows:] *= factor
        return result

    torch.manual_seed(0)
    args = torch.randn(1024, 64).bfloat16(), torch.randn(128, 64).bfloat16()
    assert verdict(eager, compiled, *args) == "refuted"
