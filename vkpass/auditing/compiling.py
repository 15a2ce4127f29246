"""Compare a real `torch.compile` of a program with eager mode."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph
from torch.nn import Parameter

from vkpass.auditing.as_written import graph_of
from vkpass.auditing.catalogue import Pattern
from vkpass.capture.edit import Edit
from vkpass.capture.invocation import label_outputs
from vkpass.compat import inductor, pattern_trees
from vkpass.judging.judge import Judge
from vkpass.numeric.inputs.recipes import ALL_TRIALS, TrialKind
from vkpass.numeric.running.interpreter import Observer
from vkpass.numeric.running.machine import Machine
from vkpass.numeric.running.subjects import Subject
from vkpass.numeric.settings import Budget, Contract
from vkpass.options import Options
from vkpass.programs import shrinking
from vkpass.programs.printing import function_of
from vkpass.programs.program import Program
from vkpass.results import Finding, Kind, Results, Step, Verdict, brief
from vkpass.values.example import Example
from vkpass.values.tensors import copy_values
from vkpass.watching.rounding import CodeSettings


class Compiled(Subject):
    """One compile, which can be judged on any values. Make it with `compiled`."""

    can_widen = False

    def __init__(
        self, pattern: Pattern, program: Program, options: Options, function: Callable[..., Any]
    ) -> None:
        super().__init__()
        self._pattern, self._options, self._function = pattern, options, function
        tensors = enumerate(program.tensors if pattern.frozen else ())
        self._constants = {i: tensor for i, tensor in tensors if isinstance(tensor, Parameter)}
        self.error: Exception | None = None
        try:
            self._call(copy_values(program.tensors))
        except Exception as error:
            self.error = error

    def execute(self, machine: Machine, observer: Observer | None) -> Results:
        outputs = self._call(machine.outcome.inputs)
        return label_outputs(list(outputs) if isinstance(outputs, tuple) else [outputs])

    @torch.no_grad()
    def _call(self, inputs: list[Any]) -> Any:
        return self._function(*(self._constants.get(i, x) for i, x in enumerate(inputs)))

    def judge(
        self,
        program: Program,
        ignored: Collection[Kind],
        trials: Collection[TrialKind] = ALL_TRIALS,
    ) -> Step:
        """`program` may differ from the compiled one in its values."""
        name = self._pattern.name
        if self.error:
            message = f"the program raised {brief(inductor.root_cause(self.error))}"
            return Step(
                name, Verdict.CRASHED, [Finding(Kind.PASS_RAISED, message, Verdict.CRASHED)]
            )
        waived = {**dict.fromkeys(map(str, ignored), ""), **self._options.declarations.waive}
        # Generated code rounds differently and draws other random numbers, by design.
        options = replace(self._options, exact=False, require_proof=False).declaring(waive=waived)
        contract = Contract(ignore=[Kind.RANDOM_STREAM])
        settings = CodeSettings(options, contract, Budget(trials=trials))
        module = graph_of(program, frozen=self._pattern.frozen)
        example = Example(program.tensors, list(program.inputs), pinned=frozenset(self._constants))
        edit = Edit(name, "the compiled program", module, module, by_inductor=True)
        return Judge(settings)(edit, example, self)

    def showing(
        self, program: Program, finding: Finding, ignored: Collection[Kind]
    ) -> tuple[Program, Finding]:
        """The program with simple values on which the finding shows, and the finding for those."""
        example, latest = finding.counterexample, [finding]
        if example is None or example.trial_kind == TrialKind.GIVEN:
            return program, finding

        def still_fails(candidate: Program) -> Program | None:
            same = all(candidate.tensors[i] is t for i, t in self._constants.items())
            found = same and fault_in(self.judge(candidate, ignored, [TrialKind.GIVEN]))
            if found and found.kind == finding.kind:
                latest[0] = found
                return candidate
            return None

        witness = dict(zip(example.names, example.inputs, strict=False))
        constant = [name for i, name in enumerate(program.inputs) if i in self._constants]
        program = shrinking.with_values(
            program, {n: v for n, v in witness.items() if n not in constant}
        )
        *_, program = program, *shrinking.shrink(program, shrinking.VALUES, still_fails)
        return program, latest[0]


def fault_in(step: Step) -> Finding | None:
    return next((f for f in step.findings if f.verdict in (Verdict.REFUTED, Verdict.CRASHED)), None)


def is_reached(pattern: Pattern, program: Program, options: Options) -> bool:
    """True if a real compile of the program applies the pattern. This generates no code."""
    with (
        pattern_trees.firings(pattern.entry) as firings,
        inductor.stopped_after_the_passes(),
        compiled(pattern, program, options),
    ):
        pass
    return bool(firings)


@contextmanager
def compiled(
    pattern: Pattern, program: Program, options: Options, *, with_pattern: bool = True
) -> Iterator[Compiled]:
    """Inductor runs all its usual passes. A user's pass runs in its last post-grad hook."""
    # Otherwise each worker would start a compiler process for every core.
    settings = {**pattern.place.settings, "compile_threads": 1}
    if pattern.owner:

        def hook(graph: Graph) -> None:
            assert graph.owning_module is not None
            pattern.apply(graph.owning_module)

        settings["post_grad_custom_post_pass"] = hook
    with ExitStack() as stack:
        stack.enter_context(inductor.config.patch(settings))
        stack.enter_context(pattern_trees.switched_off([] if with_pattern else [pattern.entry]))
        compiling = inductor.private_compile(function_of(program), dynamic=program.dynamic)
        yield Compiled(pattern, program, options, stack.enter_context(compiling))
