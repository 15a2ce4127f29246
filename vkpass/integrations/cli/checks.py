"""`vkpass check`: the checks of one function or kernel."""

from typing import Any

import click

from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import Output, reported
from vkpass.integrations.cli.runs import run_one


@click.group(short_help="Check a kernel, or compare two programs.")
def check() -> None:
    """Check one function or kernel. MODEL returns (function, args)."""


def _add_check(name: str, help: str, *own_flags: flags.Flag) -> None:
    @check.command(name, help=help)
    @click.argument("model")
    @flags.flags(*own_flags, flags.backward, flags.model)
    @reported
    def command(model: str, output: Output, **values: Any) -> int:
        return run_one(flags.case_from(name, model, values), output)


_add_check("memory", "Find accesses out of bounds, and unwritten outputs.", flags.out_arguments)
_add_check("triton", "Check that a kernel behaves the same when launched, wrapped and traced.")
_add_check("determinism", "Check that results repeat bit for bit.")


@check.command()
@click.argument("comparison")
@flags.flags(flags.exact, flags.max_error, flags.backward, flags.state)
@flags.table(
    "--sweep", metavar="KEY=A,B,...", parse=flags.literals, help="The values of one axis to sweep."
)
@flags.model
@reported
def compare(comparison: str, output: Output, **values: Any) -> int:
    """Compare a candidate with a reference.

    COMPARISON is a shipped name, file.py:name or package.module:name. It returns the arguments of
    vkpass.compare as a dict: reference, candidate, args and any of its options.
    """
    return run_one(flags.case_from("compare", comparison, values), output)


@check.command(short_help="Judge a pair of programs, before and after a change.")
@click.argument("pair")
@flags.flags(flags.dynamic, flags.backward, flags.exact, flags.max_error, flags.require_proof)
@flags.flags(flags.expectations, flags.declarations, flags.state, flags.model)
@reported
def rewrite(pair: str, output: Output, **values: Any) -> int:
    """Give the diff, the proof and the hard inputs for a pair of programs, with no pass.

    PAIR is file.py:name or package.module:name. It returns (before, after, args), or a dict with
    those three and any option of vkpass.verify_rewrite.
    """
    return run_one(flags.case_from("rewrite", pair, values), output)
