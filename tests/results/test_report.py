import json
import subprocess
import sys

import pytest

from vkpass import compat
from vkpass.results import (
    Counterexample,
    Diff,
    Expectation,
    Finding,
    Kind,
    Report,
    Step,
    UsageError,
    Verdict,
)


def report(*verdicts, **fields):
    return Report("verify", steps=[Step("p", Verdict(v)) for v in verdicts], **fields)


def test_a_reports_verdict_is_its_worst_and_equals_its_string():
    order = ["refuted", "crashed", "unknown", "tested", "proved", "unchanged"]
    assert [report(*order[first:]).verdict for first in range(6)] == order


@pytest.mark.parametrize(
    ("made", "code"),
    [
        (report("proved", "tested"), 0),
        (report("tested", findings=[Finding(Kind.STALE_METADATA, "", verdict=None)]), 0),
        (report("crashed"), 1),
        (report("proved", findings=[Finding(Kind.VALUE, "")]), 1),
        (report("proved", expectations=[Expectation("", False, "")]), 1),
        (report("unknown"), 5),
        (report("unchanged", must_fire=["p"]), 5),
        (report(must_fire=["p"]), 5),
        (report(skipped="no checkpoint"), 5),
    ],
)
def test_exit_codes(made, code):
    assert made.exit_code == code and made.ok == (code == 0)


def test_json_round_trips_without_the_live_values():
    example = Counterexample("given inputs", index=[1], error_map=[[0.5]], inputs=(object(),))
    step = Step("p", Verdict.REFUTED, [Finding(Kind.VALUE, "é<", counterexample=example)])
    step.diff, step.before = Diff({"a": 1}, {}), object()
    made = Report("verify", steps=[step])
    assert Report.from_json(made.to_json()) == made


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "newer"), ({"format": "x"}, "not a vkpass-report"), ({"steps": 3}, "steps")],
)
def test_a_bad_report_names_its_cause(change, message):
    with pytest.raises(UsageError, match=message):
        Report.from_json(json.dumps({**report("tested").to_dict(), **change}))


def test_importing_vkpass_imports_no_torch():
    code = "import sys, vkpass; vkpass.Report('x').to_json(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_private_name_that_has_gone_is_named_with_the_version():
    with pytest.raises(ImportError, match=r"torch\._ops\.Gone, which torch 2\."):
        compat.require("torch._ops:Gone")
