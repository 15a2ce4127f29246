"""`vkpass check`: the checks of one function or kernel."""

from typing import Any

import click

from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import Output, reported
from vkpass.integrations.cli.runs import run_one


@click.group(short_help="Check a kernel: memory, triton, determinism or compare.")
def check() -> None:
    """Check one function or kernel. MODEL returns (function, args)."""


@check.command()
@click.argument("model")
@click.option(
    "--out-argument",
    "out_arguments",
    metavar="INPUT",
    multiple=True,
    help="This name or position must be written whole. May be repeated.",
)
@flags.flags(flags.backward, flags.model)
@reported
def memory(model: str, output: Output, **values: Any) -> int:
    """Find accesses out of bounds, and unwritten outputs."""
    return run_one(flags.case_from("memory", model, values), output)


@check.command()
@click.argument("model")
@flags.flags(flags.backward, flags.model)
@reported
def triton(model: str, output: Output, **values: Any) -> int:
    """Check that a kernel does the same launched, wrapped and traced."""
    return run_one(flags.case_from("triton", model, values), output)


@check.command()
@click.argument("model")
@flags.flags(flags.backward, flags.model)
@reported
def determinism(model: str, output: Output, **values: Any) -> int:
    """Check that results repeat bit for bit."""
    return run_one(flags.case_from("determinism", model, values), output)


@check.command()
@click.argument("comparison")
@flags.flags(flags.exact, flags.backward, flags.state)
@flags.table(
    "--sweep", metavar="KEY=A,B,...", parse=flags.literals, help="The values of one axis to sweep."
)
@flags.model
@reported
def compare(comparison: str, output: Output, **values: Any) -> int:
    """Compare a candidate with a reference.

    COMPARISON is a shipped name, file.py:name or package.module:name. It returns the arguments of
    vkpass.compare as a dict: reference, candidate, args and, if it likes, any of its options.
    """
    return run_one(flags.case_from("compare", comparison, values), output)
