"""A slice of `tools/kernel_survey.py`: kernels that were not written for vkpass."""

import pytest

import vkpass
from tests.cases.optional import need
from tools import kernel_survey

CASES = {kernel_survey.name_of(case): case for case in kernel_survey.CASES}


def surveyed(name):
    with vkpass.cpu_triton():  # as the command line imports it
        need(CASES[name].partition(":")[0])
    return kernel_survey.survey(CASES[name])


@pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")
@pytest.mark.parametrize(
    "name",
    [
        "liger_kernel:liger_rms_norm",
        "liger_kernel:liger_cross_entropy",
        "fla:fused_recurrent_gated_delta_rule",
    ],
)
def test_a_sound_kernel_passes_every_check(name):
    row = surveyed(name)
    assert row.kernels
    for report in row.reports.values():
        report.assert_ok()
    assert "the largest size tried" in row.reports["memory"].steps[0].notes[0]


def test_the_faults_of_a_real_kernel_are_found():
    row = surveyed("liger_kernel:liger_group_norm")
    assert row.is_decided and not row.false_alarms
    assert row.reports["determinism"].verdict == "refuted"
    # A sample has 192 elements.
    assert f"at {2**31 // 192 + 2}, one wraps" in row.reports["memory"].steps[0].notes[0]
