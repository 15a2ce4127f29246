from collections import deque
from dataclasses import dataclass

import pytest
import torch

import vkpass


@dataclass(slots=True, frozen=True)
class Slotted:
    value: torch.Tensor
    count: int = 0


class Accumulator:
    def __init__(self, step):
        self.total, self.step = torch.zeros(4), step

    def __call__(self, x):
        self.total += self.step
        return x * 2


@pytest.mark.parametrize(
    "result",
    [
        lambda x, n: Slotted(x + n),
        lambda x, n: Slotted(x + 1, n),
        lambda x, n: deque([x + n]),
        lambda x, n: (x + 1, [torch.float16, torch.float32][n]),
    ],
)
def test_every_part_of_a_result_is_compared(result):
    def compared(n):
        return vkpass.compare(lambda x: result(x, 0), lambda x: result(x, n), (torch.ones(4),))

    assert compared(0).ok and compared(1).verdict == "refuted"


def test_a_list_returned_twice_equals_two_lists():
    assert vkpass.compare(lambda x: [[x]] * 2, lambda x: [[x], [x]], (torch.ones(4),)).ok


def test_a_generator_never_reads_as_tested():
    def lazy(x):
        yield x + 1

    args = (torch.ones(4),)
    reports = vkpass.check_memory(lazy, args), vkpass.check_determinism(lazy, args)
    assert {r.verdict for r in (*reports, vkpass.compare(lazy, lazy, args))} == {"unknown"}


@pytest.mark.parametrize(("step", "verdict"), [(1, "tested"), (2, "refuted")])
def test_slots_and_callable_objects_are_lent_copies(step, verdict):
    held, reference = Slotted(torch.zeros(4)), Accumulator(1)
    sides = (lambda s: s.value.add_(1).ndim), (lambda s: s.value.add_(step).ndim)
    assert vkpass.compare(*sides, (held,)).verdict == verdict
    assert vkpass.compare(reference, Accumulator(step), (torch.ones(4),)).verdict == verdict
    assert not held.value.any() and not reference.total.any()


@pytest.mark.parametrize("stage", ["aten", "post_grad"])
def test_such_results_can_be_traced(stage):
    def model(held):
        return Slotted(held.value.view(4).sin(), 3), held.value.dtype

    args = (Slotted(torch.ones(4)),)
    vkpass.verify(model, args, ["eliminate-noops"], stage=stage, allow_unchanged=True).assert_ok()
