"""The flags that commands share, and the case that they describe."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from vkpass.capture.stage import STAGES
from vkpass.integrations.suite.case import Case

Command = TypeVar("Command", bound=Callable[..., Any])
Flag = Callable[[Any], Any]


def positive(text: str) -> float:
    """Parse a positive, finite number. `click.FloatRange` would accept NaN and infinity."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a positive number")
    return float(text)


def flags(*members: Flag) -> Callable[[Command], Command]:
    """Combine several flags into one decorator. The help text lists them in this order."""

    def decorate(command: Command) -> Command:
        for member in reversed(members):
            command = member(command)
        return command

    return decorate


def literal(text: str) -> Any:
    """Parse a Python literal, `true` or `false`. Anything else stays a string."""
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip(), text))
    except (ValueError, SyntaxError, TypeError):
        return text


def literals(text: str) -> list[Any]:
    """Parse a comma-separated list of literals."""
    whole = literal(f"[{text}]")
    return whole if isinstance(whole, list) else [literal(p.strip()) for p in text.split(",")]


def table(*names: str, metavar: str, parse: Callable[[str], Any], help: str) -> Flag:
    """A flag that can be repeated, and whose KEY=VALUE pairs are collected in a dict."""

    def collect(ctx: click.Context, _: Any, given: Sequence[str]) -> dict[str, Any]:
        entries = {}
        for text in given:
            key, _, value = (part.strip() for part in text.partition("="))
            if not key or not value:
                raise click.BadParameter(f"expected {metavar}, not {text!r}")
            if key in entries:
                raise click.BadParameter(f"{key} is given twice")
            entries[key] = parse(value)
        return entries

    return click.option(*names, metavar=metavar, multiple=True, callback=collect, help=help)


def _counts(ctx: click.Context, _: Any, given: Sequence[str]) -> list[dict[str, Any]]:
    counts = []
    for text in given:
        match = re.fullmatch(r"([^=]+)=(?:(?:(\d+):)?(\d+)|([+-]\d+))", text.replace(" ", ""))
        if not match:
            raise click.BadParameter(f"expected OP=AFTER, OP=BEFORE:AFTER or OP=+N, not {text!r}")
        numbers = zip(("before", "after", "delta"), match.groups()[1:], strict=True)
        counts.append({"op": match[1], **{key: int(n) for key, n in numbers if n is not None}})
    return counts


def _switch(name: str, help: str) -> Flag:
    return click.option(name, is_flag=True, help=help)


def _repeated(*names: str, metavar: str, help: str) -> Flag:
    return click.option(*names, metavar=metavar, multiple=True, help=help)


seed = click.option("--seed", type=click.IntRange(0), metavar="N", help="Default: 0.")
device = click.option("--device", metavar="NAME", help="Pass device=NAME to the model function.")
dynamic = _switch("--dynamic", "Trace with dynamic sizes.")
exact = _switch("--exact", "Require the same bits.")
require_proof = _switch("--require-proof", "Require a proof of each step, exact or over the reals.")
max_error = click.option(
    "--max-error",
    type=positive,
    metavar="E",
    help="For a lossy change, the relative L2 error that each output may have.",
)
backward = click.option(
    "--backward/--no-backward", default=None, help="Check the backward pass too, or leave it out."
)
state = _repeated(
    "--state", metavar="file.py:name", help="Tensors outside the arguments that ops read or write."
)
out_arguments = _repeated(
    "--out-argument", "out_arguments", metavar="INPUT", help="An input that must be fully written."
)
jobs = click.option(
    "-j", "--jobs", type=click.IntRange(1, 1024), metavar="N", help="Worker processes. Default: 1."
)
only = _repeated("-k", "only", metavar="TEXT", help="Run only cases with TEXT in their name.")

capability = click.option(
    "--capability", type=int, metavar="N", help="The compute capability for vLLM. Default: 90."
)
vllm_settings = flags(
    capability,
    _repeated("--fusion", "fusions", metavar="NAME", help="Switch on this flag of vLLM's passes."),
    table(
        "--vllm-arg",
        "vllm_arguments",
        metavar="KEY=VALUE",
        parse=literal,
        help="A keyword for vllm_context, such as custom_ops=all.",
    ),
)
vllm = _switch("--vllm", "Run under the real vLLM, with no GPU.")
model = flags(
    table(
        "--arg",
        "arguments",
        metavar="KEY=VALUE",
        parse=literal,
        help="A keyword for the model function.",
    ),
    device,
    table("--inductor", metavar="KEY=VALUE", parse=literal, help="An Inductor setting."),
    seed,
    vllm,
    vllm_settings,
)
tracing = flags(
    click.option(
        "-p",
        "--pass",
        "passes",
        metavar="PASS",
        multiple=True,
        help="A pass to run. Repeat the flag for more, in the order in which they run.",
    ),
    click.option(
        "--stage",
        type=click.Choice(list(STAGES)),
        help="The graph to start from. Default: aten, or given for an exported program.",
    ),
    dynamic,
    backward,
    model,
)
ranks = flags(
    click.option(
        "--world-size",
        type=click.IntRange(1),
        metavar="N",
        help="Judge N ranks together. The model function then takes (rank, world_size).",
    ),
    _repeated("--replicated", metavar="INPUT", help="An input that is equal on all ranks."),
    _repeated("--per-rank", metavar="INPUT", help="An input that may differ between the ranks."),
)
expectations = flags(
    _repeated("--present", metavar="OP", help="Expect OP after the last pass."),
    _repeated("--absent", metavar="OP", help="Expect no OP after the last pass."),
    click.option(
        "--count",
        metavar="OP=N",
        multiple=True,
        callback=_counts,
        help="Expect N after the last pass. Also OP=BEFORE:AFTER, OP=+N and OP=-N.",
    ),
)
op_declarations = flags(
    _repeated("--stateful", metavar="OP", help="OP has state outside its arguments."),
    table(
        "--reference",
        "references",
        metavar="OP=file.py:name",
        parse=str,
        help="Run this function in place of OP.",
    ),
    table("--waive", metavar="KIND=REASON", parse=str, help="Accept one kind of finding."),
)
declarations = flags(
    _repeated(
        "--donated",
        metavar="INPUT",
        help="An input, by name or position, that a pass may overwrite.",
    ),
    table(
        "--domain",
        "domains",
        metavar="INPUT=LOW,HIGH",
        parse=lambda text: [
            float(end) if end in ("inf", "-inf") else end for end in literals(text)
        ],
        help="The range of an input's values.",
    ),
    op_declarations,
)
reproducers = click.option(
    "--reproducers",
    metavar="FOLDER",
    type=click.Path(file_okay=False),
    help="Write a pytest file here for each finding.",
)
unchanged = flags(
    _switch("--allow-unchanged", "Accept any pass that never fires."),
    _repeated("--optional", metavar="PASS", help="Accept that this pass never fires."),
)
judging = flags(exact, unchanged, expectations, declarations, state, reproducers)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The flags that the user gave. False means "not given", except after --no-backward."""
    return {
        k: v for k, v in values.items() if v or (v == 0 and (v is not False or k == "backward"))
    }


def case_from(check: str, model: str, values: dict[str, Any]) -> Case:
    """The case that a command line describes. `values` excludes the output flags."""
    options = given(values)
    if optional := options.pop("optional", None):
        options.setdefault("allow_unchanged", list(optional))
    if options.pop("no_shrink", False):
        options["shrink"] = False
    for key in options.keys() & {"donated", "out_arguments", "replicated", "per_rank"}:
        options[key] = [int(name) if name.isdecimal() else name for name in options[key]]
    on_device = options.pop("device", None)
    settings = {key: options.pop(key) for key in options.keys() & {"capability", "fusions"}}
    settings |= options.pop("vllm_arguments", {})
    case = Case(
        name=model,
        model=model,
        folder=Path.cwd(),
        check=check,
        passes=options.pop("passes", ()),
        arguments=options.pop("arguments", {}),
        inductor=options.pop("inductor", {}),
        vllm=settings if options.pop("vllm", False) or settings else None,
        options=options,
    )
    case.check_specs()
    return case.overridden(on_device)
