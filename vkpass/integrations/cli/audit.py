"""`vkpass audit`."""

from dataclasses import replace
from typing import Any

import click

from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import Output, reported
from vkpass.integrations.cli.runs import run_one
from vkpass.integrations.suite.case import COLLECTIONS
from vkpass.results import UsageError


@click.command(short_help="Check the patterns of a pass, of Inductor or of vLLM, with no model.")
@click.argument(
    "collection", metavar="[inductor|vllm]", type=click.Choice(COLLECTIONS), required=False
)
@click.option("-p", "--pass", "passes", metavar="PASS", multiple=True, help="A pass to audit.")
@click.option(
    "-k", "only", metavar="TEXT", multiple=True, help="Only patterns with TEXT in their name."
)
@click.option(
    "--programs", type=click.IntRange(0), metavar="N", help="Nearby programs for each pattern."
)
@click.option("--seconds", type=flags.positive, metavar="S", help="Stop after this long.")
@click.option("--timeout", type=flags.positive, metavar="S", help="The limit for one pattern.")
@flags.jobs
@click.option("--device", metavar="NAME", help="Where the programs run. Default: cpu.")
@click.option(
    "--baseline",
    metavar="PATH",
    type=click.Path(dir_okay=False),
    help="Show only what differs from it.",
)
@click.option("--update", is_flag=True, help="Write the baseline.")
@flags.flags(flags.reproducers, flags.seed, flags.dynamic, flags.exact, flags.require_proof)
@flags.flags(flags.op_declarations, flags.state, flags.vllm, flags.vllm_settings)
@reported
def audit(collection: str | None, output: Output, **values: Any) -> int:
    """Make programs on which each pattern fires, and judge them.

    \b
      vkpass audit --pass passes.py:patterns
      vkpass audit inductor -j 2 -k softmax --reproducers found/
    """
    if bool(collection) == bool(values["passes"]):
        raise UsageError("name either inductor, vllm, or passes of your own with --pass")
    values["passes"] = values["passes"] or (collection,)
    if values["baseline"]:
        output.refuse_to_overwrite([values["baseline"]])
    case = flags.case_from("audit", "", values)
    return run_one(replace(case, name=", ".join(case.passes)), output)
