"""`vkpass list`."""

import inspect

import click
from tabulate import tabulate

from vkpass.capture import registry
from vkpass.integrations.cli.output import prints_to_stderr
from vkpass.integrations.specs import GROUPS
from vkpass.reporting.terminal import say
from vkpass.results import brief

_SECTIONS = {group.removeprefix("vkpass."): group for group in GROUPS.values()}


@click.command("list", short_help="List the passes and models that have a name.")
@click.argument("section", required=False, type=click.Choice(list(_SECTIONS)))
def list_names(section: str | None) -> int:
    """List the passes, models and comparisons that installed packages provide by name."""
    blocks = []
    with prints_to_stderr():
        for title in [section] if section else _SECTIONS:
            group = _SECTIONS[title]
            rows = [(name, _summary(group, name)) for name in registry.names(group)]
            lines = tabulate(rows, tablefmt="plain", disable_numparse=True).splitlines()
            blocks.append("\n  ".join([f"{title}:", *(lines or ["none"])]))
    say("\n\n".join(blocks))
    return 0


def _summary(group: str, name: str) -> str:
    try:
        found = registry.load(group, name)
    except Exception as error:  # one broken package should not hide the rest
        return f"cannot be loaded: {brief(error)}"
    text = found.__doc__ or getattr(inspect.getmodule(found), "__doc__", None) or ""
    return text.strip().partition("\n")[0]
