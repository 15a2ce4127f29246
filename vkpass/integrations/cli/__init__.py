"""The `vkpass` command. Nothing here imports torch until a command needs it."""

import faulthandler
import traceback
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import SkipTest

import click

from vkpass.integrations.cli import audit, checks, ci, graphs, listing, verify, vllm, watch
from vkpass.integrations.cli.output import INTERRUPTED
from vkpass.integrations.cli.supervisor import supervised
from vkpass.integrations.suite.running import FAULT, NOT_VERIFIED, USAGE
from vkpass.results import Undecidable, UnsupportedVersion, UsageError

_SHORT_ERRORS = {
    UsageError: USAGE,
    UnsupportedVersion: FAULT,
    Undecidable: NOT_VERIFIED,
    SkipTest: NOT_VERIFIED,
}


class _Program(click.Group):
    """Turns the value that a command returns, or the error that it raises, into an exit code."""

    def main(self, args: Any = None, *more: Any, **options: Any) -> Any:
        """Run in a child process, unless another program is calling and has passed `args`."""
        command = partial(super().main, args, *more, **options)
        return supervised(command) if args is None else command()

    def invoke(self, ctx: click.Context) -> Any:
        if not faulthandler.is_enabled():  # a segfault in a kernel should show the user's line
            with suppress(OSError, ValueError, RuntimeError):  # stderr may have no descriptor
                faulthandler.enable()
        try:
            code = super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            click.echo("vkpass: interrupted", err=True)
            code = INTERRUPTED
        except SystemExit as error:  # The user's code called exit(), which is never a success.
            click.echo(f"Error: the model or a pass called exit({error})", err=True)
            code = 1
        except Exception as error:
            code = _explain(error)
        ctx.exit(code)


def _explain(error: Exception) -> int:
    for kind, code in _SHORT_ERRORS.items():
        if isinstance(error, kind):
            click.echo(f"Error: {error}", err=True)
            return code
    traceback.print_exception(error)
    click.echo("Error: this is a fault in vkpass. It says nothing about your pass.", err=True)
    return FAULT


@click.group("vkpass", cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="vkpass", prog_name="vkpass")
def main() -> None:
    """Verify torch.compile and FX graph passes.

    A MODEL is a shipped name, or file.py:name or package.module:name for a function that returns
    (model, args). A pass is named in the same ways.

    \b
    Exit codes:
      0  ok
      1  refuted, crashed, an unmet expectation or a regression
      2  the request is wrong
      3  a fault in vkpass
      5  not verified: unknown, or a pass that never fired
    """


for _command in (
    *(verify.verify, verify.fuzz, audit.audit, watch.watch, vllm.vllm, checks.check),
    *(ci.ci, graphs.dump, graphs.diff, listing.list_names),
):
    main.add_command(_command)
