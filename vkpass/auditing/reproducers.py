"""The files that reproduce an audit's findings. For Inductor's patterns they need only torch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from vkpass.auditing.catalogue import Pattern
from vkpass.capture.stage import stage_named
from vkpass.compat import pattern_trees
from vkpass.compat.inductor_patterns import IMPORT_OF_CONFIG, Place
from vkpass.options import Options
from vkpass.programs.failures import FailingProgram, attach
from vkpass.programs.job import Job
from vkpass.programs.probing import Symptom, confirm, symptoms_in
from vkpass.programs.program import Program
from vkpass.programs.reproducers import Writer
from vkpass.results import Finding, Kind, Report, Verdict
from vkpass.values.tensors import tensors_in

_CHECKS = {
    Kind.STRIDES: "assert [t.stride() for t in actual] == [t.stride() for t in expected]",
    Kind.ALIASING: "assert sharing(actual) == sharing(expected)",
}
_CLOSE = "torch.testing.assert_close(actual, expected, rtol={0:.1g}, atol={1:.1g}, equal_nan=True)"
_TF32 = 'torch.set_float32_matmul_precision("high")'
_SHARING = """def sharing(tensors):
    addresses = [t.untyped_storage().data_ptr() for t in tensors]
    return [addresses.index(address) for address in addresses]


"""
_TEST = '''@torch.no_grad()
def results(function):
    """The outputs, and then the inputs as the call left them."""
    arguments = inputs()
    outputs = function(*arguments)
    return [*(outputs if isinstance(outputs, tuple) else [outputs]), *arguments]


{settings}def test_{title}():
    expected, actual = results(program), results(torch.compile(program{dynamic}))
    {check}


if __name__ == "__main__":
    test_{title}()'''


def for_a_pass(
    finding: Finding, found: FailingProgram, pattern: Pattern, job: Job, folder: Path | None
) -> list[str]:
    """Attach the program and a test of the whole pass. Return notes on what the test lacks."""
    assert pattern.owner is not None
    finding.reproduce = f"audit(..., only={[pattern.name]!r}, seed={job.options.seed})"
    if folder is None:
        return attach(finding, found, job, None)
    # The pass is looked for in the module that defines its pattern.
    home = pattern_trees.defining_function(pattern.entry)
    for stage in ("pre_grad",) if pattern.pre_grad else ("aten", "post_grad"):
        options = replace(job.options, stage=stage_named(stage))
        whole = Job(home, [pattern.owner], options)
        evidence = confirm(whole, found.program)
        if evidence and symptoms_in(Report.from_dict(evidence.report)):
            return attach(finding, found, whole, folder)
    attach(finding, found, job, None)
    return ["no reproducer was written: the whole pass does not show the fault on a traced program"]


def for_a_compile(
    finding: Finding, program: Program, pattern: Pattern, folder: Path | None
) -> list[str]:
    """Write a script that compares `torch.compile` with eager mode. Return notes on failure."""
    settings = pattern.place.settings
    under = f", with the Inductor settings {dict(settings)}" if settings else ""
    under += f", after {_TF32}" * pattern.place.tf32
    finding.reproduce = f"torch.compile(program) against eager mode{under}"
    if folder is None:
        return []
    if pattern.owner:
        return ["no reproducer was written: run the program with the pass as a post-grad hook"]
    assert finding.counterexample is not None
    writer = _Script(folder, program, finding, pattern.place)
    try:
        path, _ = writer.write(Symptom(pattern.name, finding.kind, Verdict.REFUTED), finding)
    except OSError as error:  # the report must not be lost with the file
        return [f"no reproducer was written to {folder}: {error.strerror or error}"]
    finding.counterexample.reproducer, finding.reproduce = str(path), f"python {path}"
    return []


class _Script(Writer):
    first_line = (
        "# This compares torch.compile with eager mode, and fails while the fault is there."
    )

    def __init__(self, folder: Path, program: Program, finding: Finding, place: Place) -> None:
        super().__init__(folder, Job(None, (), Options()), program)
        self._finding, self._place = finding, place

    def libraries(self) -> list[str]:
        return ["import torch", *[IMPORT_OF_CONFIG] * bool(self._place.settings)]

    def passes(self) -> Iterator[str]:
        yield from [_TF32] * self._place.tf32

    def test(self, title: str) -> str:
        kind, settings = self._finding.kind, self._place.settings
        return _SHARING * (kind == Kind.ALIASING) + _TEST.format(
            title=title,
            settings=f"@config.patch({dict(settings)!r})\n" * bool(settings),
            dynamic=", dynamic=True" * self._program.dynamic,
            check=_CHECKS.get(kind) or _CLOSE.format(*self._tolerances()),
        )

    def _tolerances(self) -> tuple[float, float]:
        """The usual ones for the program's dtypes, unless those would let the fault pass."""
        values = tensors_in([*self._program.tensors, *self._program.values.values()])
        is_coarse = any(t.dtype in (torch.float16, torch.bfloat16) for t in values)
        usual, shown = 2e-2 if is_coarse or self._place.tf32 else 1e-4, self._finding.counterexample
        assert shown is not None
        with suppress(ValueError):  # no element was located, or it is no number
            expected, actual = complex(str(shown.expected)), complex(str(shown.actual))
            if (room := abs(actual - expected) / 4) > 0:
                return min(usual, room / (abs(expected) or room)), min(usual, room)
        return usual, usual
