"""The arguments of `watch`."""

import pytest

import vkpass
from tests.watching.compiling import (
    POST,
    aten,
    sin_to_cos,
    swap,
    watched,
    wave,
    waves,
)


def test_passes_are_chosen_by_name():
    report = watched(wave, waves(), {POST: sin_to_cos}, passes=["remove_noop_ops"])
    assert {step.name for step in report.steps} == {"remove_noop_ops"} and report.ok
    assert watched(wave, waves(), passes="no_such_pass").verdict == "unknown"


def test_declarations_apply_and_are_shown():
    drop_abs = swap(aten.abs.default, aten.clone.default)
    settings, positive = {POST: drop_abs}, [waves()[0].abs()]
    assert not watched(lambda x: x.abs() + 1, positive, settings).ok
    report = watched(lambda x: x.abs() + 1, positive, settings, domains={"x": (0, 9)})
    assert report.ok and report.declarations == ["input 'x' lies in [0, 9]"]
    assert watched(wave, waves(), {POST: sin_to_cos}, waive=["value"]).ok


@pytest.mark.parametrize("options", [{"passes": [sin_to_cos]}, {"seed": -1}, {"donated": [0]}])
def test_bad_options_are_usage_errors(options):
    with pytest.raises(vkpass.UsageError):
        vkpass.watch(**options)
