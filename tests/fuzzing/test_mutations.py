"""Each kind of near miss is among the valid single changes of a small program."""

from contextlib import suppress
from functools import cache

import pytest
import torch

from tests.rewriting import randn
from vkpass.capture.calling import resolve_passes
from vkpass.fuzzing import mutations
from vkpass.options import Options
from vkpass.programs.job import Job
from vkpass.programs.origins import programs_of, with_touched_calls
from vkpass.programs.printing import annotated_source
from vkpass.programs.running import Invalid, run


@torch.library.custom_op("near_miss::scale_", mutates_args=("x",))
def scale_(x: torch.Tensor, by: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    x.mul_(by).add_(0 if bias is None else bias)


@torch.library.custom_op("near_miss::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def splitting(x, y):
    a, b = x[:, 2:].split([2, 4], 1)
    return torch.cat([a * 2, b], 1) + y


def writing(x, y):
    h = x.sin()
    scale_(h, y)
    return h.slice_scatter(y, 0, 0, 4).cos()


def storing(x, rows, v):
    x[rows] = v
    return v * 2


def scaling(x, scale):
    return x * scale


def one_batch(x):
    return x.view(3, 4).sin()


def permuting(x):
    return x.permute(0, 2, 1).permute(0, 2, 1).sin()


def swapping(x):
    return x.transpose(0, 1).transpose(0, 1).sin()


MODELS = {splitting: (randn(4, 8), randn(4, 6)), writing: (randn(4, 8), randn(4, 8, seed=1))}
MODELS[scaling] = randn(2, 3, 4), randn(4)
MODELS[one_batch] = (randn(1, 3, 4),)
MODELS[permuting] = MODELS[swapping] = (randn(2, 3, 4),)
MODELS[storing] = randn(4, 8), torch.tensor([1, 2]), randn(2, 8)


@cache
def near_misses(model):
    job = Job(model, resolve_passes(["cleanup"]), Options())
    [program] = programs_of(job, MODELS[model], None, largest=1000)
    program, sources = with_touched_calls(run(program, job.options.declarations)), []
    for mutant in mutations.systematic(program, job.custom_ops([program])):
        with suppress(Invalid):
            sources.append(annotated_source(run(mutant, job.options.declarations)))
    return sources


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (splitting, "[2, 4], -1)"),
        (splitting, "(slice_1, [4, 2], 1)"),
        (splitting, "part_1, part = "),
        (permuting, "(x, [1, 2, 0])\n    permute_1 = aten.permute.default(permute, [1, 2, 0])"),
        (swapping, "(x, [1, 2, 0])\n    transpose_1 = aten.permute.default(transpose, [1, 2, 0])"),
        (splitting, "([mul, part_1, extra], 1)"),
        (splitting, "(part, -0.0)"),
        (splitting, "(part, 1.0)"),
        (splitting, "alpha=0)"),
        (splitting, "aten.add.Tensor(y, cat)"),
        (splitting, "aten.sub.Tensor(cat, y)"),
        (splitting, "aten.add_.Tensor(cat, y)"),
        (splitting, "# y: float16[4, 6]"),
        (splitting, "# x: int64[4, 8]\n# y: int64[4, 6]"),
        (splitting, "# x: float32[1, 8]\n# y: float32[1, 6]"),
        (splitting, "# x: float32[5, 8]"),
        (splitting, "# y: float32[4, 1]"),
        (splitting, "# y: float32[4, 6] strides [1, 4]"),
        (splitting, "# y: float32[4, 6] strides [0, 1]"),
        (splitting, "# y: float32[4, 6] strides [9, 1]"),
        (splitting, "# y: float32[4, 6] offset 24"),
        (splitting, "# sizes are dynamic"),
        (splitting, "return add, cat"),
        (splitting, "aten.add.Tensor(y, y)"),
        (splitting, "add_1 = aten.add.Tensor(add, y)"),
        (splitting, "mul = torch.rand("),
        (scaling, "# x: float32[2, 4, 4]\n# scale: float32[4, 1]"),
        (scaling, "# x: float32[2, 3, 4] strides [12, 1, 3]"),
        (scaling, "# x: float32[2, 3, 1028]"),
        (scaling, "# x: float32[0, 3, 4]"),
        (scaling, "# x: complex64[2, 3, 4]\n# scale: float32[4]"),
        (splitting, "float32[0]\n"),
        (one_batch, "aten.view.default(x, [6, 4])"),
        (writing, "# x: float32[8, 8]"),
        (writing, "(sin, y_1, 0, 0, -1)"),
        (writing, "(sin, y_1, 0, 0, 4, step=2)"),
        (writing, "(sin, y, bias="),
        (writing, "bias=halve)"),
        (writing, "torch.stack([clone, sin])"),
        (writing, "scale_.default(clone, y)"),
        (writing, "scale_.default(view, y)"),
        (writing, "torch.stack([mul, clone])"),
        (writing, "y.add_(1)"),
        (writing, "y.copy_(y_1)"),
        (storing, "aten.index_put.default(x, [rows], v)\n    x.copy_(x_1)"),
        (writing, "halve.default(cos)"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_near_miss_is_generated(model, text):
    assert any(text in source for source in near_misses(model))


def test_no_valid_program_writes_to_an_expanded_tensor():
    assert not any("scale_.default(expand," in source for source in near_misses(writing))


@pytest.mark.parametrize("model", MODELS)
def test_no_kind_of_change_raises_on_ordinary_tensors(model, monkeypatch):
    monkeypatch.setattr(mutations, "_until_refused", lambda stream: stream)
    assert near_misses.__wrapped__(model) == near_misses(model)
