"""`vkpass vllm`."""

from dataclasses import replace
from typing import Any

import click

from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import Output, reported
from vkpass.integrations.cli.runs import run_one


@click.command(short_help="Judge vLLM's passes on one of its models, from a Hugging Face config.")
@click.argument("config")
@click.option(
    "-p", "--pass", "passes", metavar="PASS", multiple=True, help="Add a pass to the pass manager."
)
@click.option("--no-weights", is_flag=True, help="Keep the model's size, and build no weights.")
@flags.flags(flags.vllm_settings, flags.seed, flags.exact, flags.require_proof)
@flags.flags(flags.unchanged, flags.expectations, flags.op_declarations)
@reported
def vllm(config: str, no_weights: bool, output: Output, **values: Any) -> int:
    """Build vLLM's model for CONFIG, and judge its pass manager and split_graph on it.

    CONFIG is a config.json, or its folder. The model is made small, unless it has no weights.
    Each fusion and each pass that you name has to fire.

    \b
      vkpass vllm config.json --fusion fuse_norm_quant --vllm-arg quantization=fp8
    """
    case = flags.case_from("vllm", config, values)
    return run_one(replace(case, options={**case.options, "weights": not no_weights}), output)
