import pytest
import torch

from vkpass.numeric.running.poison import HUGE, NAN, Guard, poison_allocation, poisoned_with
from vkpass.values.tensors import view_like

ROWS = torch.arange(8.0).view(2, 4)[:, :2]


def guarded(tensor, poison=NAN, *, strict=True):
    guard = Guard.around("x", [tensor], poisoned_with(poison), 0, strict=strict)
    return guard, view_like(guard.inside(), tensor)


@pytest.mark.parametrize(
    ("byte", "strict", "offset"),
    [
        (-4, False, -4),
        (32, False, 32),
        (33, True, 32),
        (8, True, 8),
        (8, False, None),
        (4, True, None),
    ],
)
def test_a_write_to_a_band_is_stray_and_one_to_a_gap_only_if_strict(byte, strict, offset):
    guard, copy = guarded(ROWS, strict=strict)
    assert torch.equal(copy, ROWS) and guard.first_stray_write() is None
    guard.buffer[guard.band + byte] = 1
    position = guard.first_stray_write()
    assert (position and guard.offset(position)) == offset
    assert guard.is_out_of_bounds(guard.band + byte) == (offset is not None)


def test_only_the_given_elements_become_unwritten():
    guard, copy = guarded(ROWS)
    guard.poison_elements(copy[1])
    assert copy.isnan().tolist() == [[False, False], [True, True]]
    assert guard.first_stray_write() is None


@pytest.mark.parametrize(("poison", "byte"), [(NAN, 1), (HUGE, 0)])
def test_unwritten_bools_are_valid(poison, byte):
    allocated = torch.tensor([True, False])
    guard, copy = guarded(allocated, poison)
    guard.poison_elements(copy)
    poison_allocation(allocated, poison)
    assert copy.view(torch.uint8).tolist() == allocated.view(torch.uint8).tolist() == [byte] * 2
