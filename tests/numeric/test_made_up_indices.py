"""Off the CPU, a float that becomes a kernel's index keeps its given value."""

import pytest
import torch

from tests.rewriting import aten, randn
from vkpass.numeric.inputs.recipes import ALL_TRIALS
from vkpass.numeric.inputs.trials import Trials
from vkpass.numeric.running.indices import IndexTracker, IntegerRoles
from vkpass.numeric.running.thresholds import InputUses, UseTracker
from vkpass.values.example import Example


@pytest.mark.parametrize(("device", "trusted"), [("meta", True), ("cpu", False)])
def test_a_cast_float_is_followed_to_a_kernel(device, trusted):
    table, place = randn(8, 4, device=device), randn(3, device=device)
    roles, uses = IntegerRoles(), InputUses()
    trackers = IndexTracker([table, place], roles), UseTracker([table, place], uses)

    def call(op, *args, **kwargs):
        result = op(*args, **kwargs)
        for tracker in trackers:
            tracker.see(op, args, kwargs, result)
        return result

    scaled = call(aten.mul.Tensor, place, 8)
    rows = call(aten.add.Tensor, call(aten._to_copy.default, scaled, dtype=torch.int64), 1)
    trackers[0].see_kernel([table, rows])
    assert (roles.trusts_floats, uses.truncated) == (trusted, {1})


@pytest.mark.parametrize("trusted", [True, False])
def test_no_trial_changes_a_float_that_a_kernel_trusts(trusted):
    example = Example([randn(8, 4), randn(3)], ["table", "place"])
    trials = Trials(example, seed=0)
    trials.seen.roles.trusts_floats, trials.seen.reference.truncated = trusted, {1}
    drawn = [trial.draw(0) for trial in trials.of(ALL_TRIALS)]
    kept = [all(torch.equal(values[i], example.values[i]) for values in drawn) for i in (0, 1)]
    assert kept == [False, trusted]
