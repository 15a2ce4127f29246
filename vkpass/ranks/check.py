"""`verify_ranks`: trace every rank, run the passes on each, and judge all ranks together."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from vkpass import kernels
from vkpass.capture.calling import NamedPass, name_of, resolve_passes
from vkpass.capture.capturing import Capture, capture
from vkpass.compat import distributed
from vkpass.differ import Count
from vkpass.judging.effects import used_declarations
from vkpass.judging.judge import Judge
from vkpass.judging.passes import (
    checked_expectations,
    passes_that_must_fire,
    say_how_to_reproduce,
    subgraph_edits,
)
from vkpass.judging.whole_model import compare_with_model
from vkpass.judging.why_not import why_not
from vkpass.numeric.running.subjects import PlainRuntime
from vkpass.numeric.settings import Settings
from vkpass.ops.declarations import Declarations, Domain, InputName, State
from vkpass.options import Options
from vkpass.ranks.exchanges import ranks_named
from vkpass.ranks.rounds import TANGENTS, RankCapture, Round, rounds
from vkpass.ranks.simulation import Building, Rank, RankInvocation, built
from vkpass.ranks.steps import aligned_edits, judge_step
from vkpass.results import (
    Kind,
    Report,
    Role,
    Undecidable,
    UsageError,
    new_findings,
    not_checked,
    progress,
)
from vkpass.values.seeds import check_seed, random_state_kept, seed_generators
from vkpass.values.sizes import DynamicSizes
from vkpass.values.tensors import is_strided

MOST_RANKS = 128
_NAMES_SHOWN = 12
_ALL_EQUAL = (
    "every input is equal on all ranks, which can hide a wrong reduction or a wrong rank; "
    "name those that may differ in per_rank="
)

Names = InputName | Iterable[InputName]


@progress.shown()
def verify_ranks(
    build: Callable[[int, int], Any],
    passes: Any,
    *,
    world_size: int = 2,
    replicated: Names = (),
    per_rank: Names = (),
    kwargs: Mapping[str, Any] | None = None,
    stage: str | None = None,
    dynamic: bool = False,
    backward: bool | None = None,
    exact: bool = False,
    require_proof: bool = False,
    max_error: float | None = None,
    expect: Iterable[Count] = (),
    allow_unchanged: bool | Iterable[str] = False,
    seed: int = 0,
    donated: Iterable[InputName] = (),
    domains: Mapping[InputName, Domain] | None = None,
    stateful: Iterable[Any] = (),
    state: State = (),
    references: Mapping[Any, Callable[..., Any]] | None = None,
    waive: Mapping[str, str] | Iterable[str] | None = None,
) -> Report:
    """Give a verdict on each pass, for all ranks of a distributed model, in this one process.

    `build(rank, world_size)` returns that rank's `(model, args)`. In it and in a pass,
    `torch.distributed` acts as in that rank's process. An input that is equal on several ranks
    stays equal in every trial; `replicated` and `per_rank` name inputs for which the example is no
    guide. docs/how-to/ranks.md has the rest.
    """
    members, expectations = resolve_passes(passes), checked_expectations(expect)
    if not members:
        raise UsageError("passes is empty, so there is nothing to verify")
    report = Report("verify_ranks", name_of(build), seed=seed)
    report.must_fire = passes_that_must_fire(members, allow_unchanged)
    with captured_ranks(
        build,
        world_size,
        members,
        report,
        replicated=replicated,
        per_rank=per_rank,
        kwargs=kwargs,
        stage=stage,
        dynamic=dynamic,
        backward=backward,
        exact=exact,
        require_proof=require_proof,
        max_error=max_error,
        seed=seed,
        donated=donated,
        domains=domains,
        stateful=stateful,
        state=state,
        references=references,
        waive=waive,
    ) as (captures, options):
        report.options = {"world_size": str(world_size), **options.shown()}
        _judge(report, captures, options)
    report.expectations = [_on_every_rank(each, captures) for each in expectations]
    report.declarations[:0] = used_declarations(options.declarations, report).lines()
    say_how_to_reproduce(report)
    return report


@contextmanager
def captured_ranks(
    build: Callable[[int, int], Any],
    world_size: int,
    passes: Sequence[NamedPass],
    report: Report,
    *,
    replicated: Names = (),
    per_rank: Names = (),
    kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    **keywords: Any,
) -> Iterator[tuple[list[RankCapture], Options]]:
    """Each rank's graphs before and after each pass, not yet judged."""
    _check_request(build, world_size)
    check_seed(seed)
    with _alone(), ExitStack() as stack:
        ranks = [Rank(number, world_size) for number in range(world_size)]
        invocations = _build_all(build, ranks, kwargs, seed, report)
        first, captures = invocations[0], []
        options = Options.checked(
            first.args,
            first.kwargs,
            model=first.program or first.model,
            passes=passes,
            seed=seed,
            **keywords,
        )
        for rank, invocation in zip(ranks, invocations, strict=True):
            progress.announce("tracing the ranks", rank.number, world_size)
            stack.enter_context(invocation.with_shards())
            declared = _declared(invocation, invocations, replicated, per_rank)
            made = _capture(stack, rank, invocation, invocations, passes, options)
            captures.append(RankCapture(rank, made, declared))
        yield captures, options


def _check_request(build: Any, world_size: Any) -> None:
    if type(world_size) is not int or not 1 <= world_size <= MOST_RANKS:
        raise UsageError(f"world_size should be from 1 to {MOST_RANKS}, not {world_size!r}")
    refusal = UsageError(f"build should be a function of (rank, world_size), not {build!r:.80}")
    if isinstance(build, torch.nn.Module):
        raise refusal
    try:
        inspect.signature(build).bind(0, world_size)
    except (TypeError, ValueError):
        raise refusal from None
    if not dist.is_available():
        raise UsageError("this build of torch has no torch.distributed")


@contextmanager
def _alone() -> Iterator[None]:
    """Hide the user's own process groups, so that nothing can be sent through them."""
    with (
        random_state_kept(),
        kernels.cpu_triton(),
        distributed.GroupState().active(),
        distributed.simulating(),
    ):
        yield


def _build_all(
    build: Any, ranks: Sequence[Rank], kwargs: Any, seed: int, report: Report
) -> list[RankInvocation]:
    building, invocations = Building(), []
    for rank in ranks:
        seed_generators((seed + rank.number) % 2**63)  # as in a launch, unless `build` seeds
        with rank.active():
            with building:
                made = build(rank.number, rank.world_size)
            invocations.append(built(made, kwargs))
    if building.undelivered:
        report.notes.append(
            f"in build, {', '.join(sorted(building.undelivered))} exchanged no values between the "
            "ranks; name the inputs that it makes equal in replicated="
        )
    return invocations


def _declared(
    own: RankInvocation, everyone: Sequence[RankInvocation], replicated: Names, per_rank: Names
) -> dict[str, bool]:
    def resolved(given: Any) -> set[str]:
        names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else [*given]
        inputs = [name for name in names if name != TANGENTS]
        positions = own.example(Declarations.checked(donated=inputs), *everyone).donated
        return {own.names[i] for i in positions} | ({TANGENTS} if inputs != names else set())

    equal, different = resolved(replicated), resolved(per_rank)
    if both := equal & different:
        raise UsageError(f"{min(both)} is in both replicated and per_rank")
    return dict.fromkeys(equal, True) | dict.fromkeys(different, False)


def _capture(
    stack: ExitStack,
    rank: Rank,
    invocation: RankInvocation,
    everyone: Sequence[RankInvocation],
    passes: Sequence[NamedPass],
    options: Options,
) -> Capture:
    example, runtime = (
        invocation.example(options.declarations, *everyone),
        PlainRuntime(options.declarations),
    )
    flags = {"dynamic": options.dynamic, "backward": options.backward}
    with rank.active():
        try:
            return stack.enter_context(
                capture(invocation, example, passes, runtime, stage=options.stage, **flags)
            )
        except UsageError as error:
            raise UsageError(f"on rank {rank.number}, {error}") from error.__cause__


def _judge(report: Report, captures: Sequence[RankCapture], options: Options) -> None:
    judge, first_edits = Judge(Settings(options)), []
    unreached = {g.history.untouched: g.history for each in captures for g in each.capture.graphs}
    try:
        for number, current in enumerate(rounds(captures, options)):
            for graph in filter(None, current.graphs):
                unreached.pop(graph.history.untouched, None)
            report.notes += [_ALL_EQUAL] * (number == 0 and _is_all_equal(current))
            _judge_subgraphs(report, judge, current)
            for edits in aligned_edits(current):
                first_edits.append((len(report.steps), first := next(filter(None, edits))))
                progress.announce(f"judging {first.name} on {first.graph}")
                report.steps.append(judge_step(judge, current, edits))
                equal = _equal_inputs(current)
                report.declarations += [line for line in equal if line not in report.declarations]
        for history in unreached.values():
            if any(edit.fired for edit in history.edits):
                raise Undecidable(f"{history.name} does not run when the ranks run together")
    except Undecidable as reason:
        report.findings.append(not_checked(f"later graphs may be unchecked: {reason}"))
    never_fired = report.never_fired
    for position, edit in first_edits:
        if edit.name.partition(": ")[0] in never_fired or edit.name in never_fired:
            report.steps[position].notes += why_not(edit)
    report.findings += new_findings(judge.inherited, report.all_findings)
    report.notes += dict.fromkeys(note for each in captures for note in each.capture.notes)
    if not all(each.capture.example.has_data for each in captures):
        report.notes.append(
            "with no weights, nothing is compared with the uncompiled model, and the equal inputs "
            "are a guess from how the graph uses them; replicated= and per_rank= correct it"
        )
        return
    for each in captures:
        report.findings += new_findings(_against_the_model(each, options), report.findings)


def _judge_subgraphs(report: Report, judge: Judge, current: Round) -> None:
    """A pass runs on the branches of a `cond` first. Each rank's are judged alone."""
    for member, graph, example in zip(current.members, current.graphs, current.given, strict=True):
        if graph is None or not graph.history.children:
            continue
        with member.rank.active(simulated=False):
            for edit, inputs in subgraph_edits(graph.history, example, judge.settings.declarations):
                step = judge(
                    replace(edit, graph=f"{edit.graph} of rank {member.rank.number}"), inputs
                )
                report.steps.append(step)


def _against_the_model(member: RankCapture, options: Options) -> Iterator[Any]:
    """Compare one rank's trace with its model. In both, the collectives are a fake group's."""
    with member.rank.active():
        findings = list(compare_with_model(member.capture, options, final=False))
    for finding in findings:
        # Dynamo spells collectives differently, so only the results can be compared.
        is_result = finding.label and finding.label.role is not Role.STATEFUL_ARGUMENT
        if finding.kind == Kind.BASELINE_MISMATCH and is_result:
            yield replace(finding, message=f"on rank {member.rank.number}, {finding.message}")


def _equal_inputs(current: Round) -> Iterator[str]:
    graph = next(filter(None, current.graphs)).history.name
    for ranks, names in current.inputs.shared().items():
        where = "all ranks" if len(ranks) == len(current.members) else ranks_named(ranks)
        distinct = list(dict.fromkeys(_without_numbers(names) if names[_NAMES_SHOWN:] else names))
        yield f"these inputs of {graph} are equal on {where}: {', '.join(distinct)}"
    if current.members[1:] and DynamicSizes.of(
        next(filter(None, current.graphs)).history.untouched
    ):
        yield "a dynamic size that is equal on two ranks in the example stays equal on them"


def _is_all_equal(current: Round) -> bool:
    """As when `build` seeds every rank alike and forgets to take a shard."""
    values, count = current.inputs.example().values, len(current.members)
    seats = [
        s for s, value in zip(current.inputs.classes, values, strict=True) if is_strided(value)
    ]
    return count > 1 and not current.members[0].declared and {*map(len, seats)} == {count}


def _without_numbers(names: Iterable[str]) -> Iterator[str]:
    """The layers of a deep model are alike, so "layers.7.norm" becomes "layers.*.norm"."""
    for name in names:
        yield ".".join("*" if part.isdecimal() else part for part in name.split("."))


def _on_every_rank(expectation: Count, captures: Sequence[RankCapture]) -> Any:
    """The result on the first rank that does not meet it, or else on rank 0."""
    results = []
    for each in captures:
        histories = [graph.history for graph in each.capture.graphs]
        result = expectation.check([h.untouched for h in histories], [h.final for h in histories])
        results.append(replace(result, found=f"{result.found} on rank {each.rank.number}"))
    return min(results, key=lambda result: result.met)
