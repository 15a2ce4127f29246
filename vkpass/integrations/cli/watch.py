"""`vkpass watch`."""

import os
import runpy
import sys
import traceback
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import click

import vkpass
from vkpass.integrations.cli import flags
from vkpass.integrations.cli.output import INTERRUPTED, Output, prints_to_stderr, reported
from vkpass.integrations.cli.runs import finish_one
from vkpass.integrations.specs import load
from vkpass.results import Finding, Kind, UsageError, Verdict, brief, not_checked

_ALSO_AFTER_THE_SCRIPT = ("--json", "--junit", "--markdown", "--html", "--pass", "--waive")


class _ScriptCommand(click.Command):
    """Passes the arguments after the script to it, except for `_ALSO_AFTER_THE_SCRIPT`."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ours, others, words = [], [], iter(args[:end])
        for word in words:
            if word.partition("=")[0] in _ALSO_AFTER_THE_SCRIPT:
                value = [] if "=" in word else list(islice(words, 1))
                if "=" not in word and not value:
                    raise click.UsageError(
                        f"{word} needs a value; put the script's flags after --", ctx
                    )
                ours += [word, *value]
            else:
                others.append(word)
        return super().parse_args(ctx, [*ours, *others, *args[end + 1 :]])


@click.command(cls=_ScriptCommand, short_help="Judge the passes of a script's torch.compile calls.")
@click.argument("script", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--pass", "passes", metavar="NAME", multiple=True, help="Judge only these passes.")
@click.option("--eager", is_flag=True, help="Also judge Dynamo, by running the Python again.")
@flags.flags(flags.seed, flags.declarations, flags.vllm, flags.capability)
@reported
def watch(script: Path, args: tuple[str, ...], eager: bool, output: Output, **values: Any) -> int:
    """Run SCRIPT, and judge each torch.compile in it: its passes and its result.

    Arguments after SCRIPT go to the script, except for the report flags, --pass and --waive.
    Everything after -- goes to the script.

    \b
      vkpass watch train.py --steps 1 --html report.html
    """
    if not script.is_file():
        raise UsageError(f"no such file: {script}")
    output.refuse_to_overwrite([script])
    output.withdraw_old_reports("watch")
    capability = values.pop("capability")
    if values.pop("vllm") or capability is not None:
        vkpass.vllm_on_cpu(capability)
    # There is no progress bar, because the script may be using the terminal.
    with (
        prints_to_stderr() if output.takes_stdout else nullcontext(),
        vkpass.watch(eager=eager, **_live(flags.given(values))) as watcher,
    ):
        ending = _run(script, args)
    report = watcher.report
    report.name = str(script)
    if ending is not None:
        report.findings.append(_unfinished(ending))
    code = finish_one(report, output)
    return INTERRUPTED if isinstance(ending, KeyboardInterrupt) else code


def _live(options: dict[str, Any]) -> dict[str, Any]:
    if specs := options.get("references"):
        options["references"] = {op: load(s, "reference", Path.cwd()) for op, s in specs.items()}
    return options


def _run(script: Path, args: tuple[str, ...]) -> BaseException | None:
    """Run it as `python script.py` would. Returns what stopped it early, if anything did."""
    saved = sys.argv, sys.path[:], os.getcwd()
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as exit:
        return exit if exit.code else None
    except (Exception, KeyboardInterrupt) as error:
        return error
    finally:
        sys.argv, sys.path[:] = saved[:2]
        os.chdir(saved[2])  # the paths of the reports are relative to it
    return None


def _unfinished(error: BaseException) -> Finding:
    if isinstance(error, KeyboardInterrupt):
        return not_checked("the script was interrupted")
    frames = traceback.extract_tb(error.__traceback__)
    while frames and (frames[0].filename == __file__ or "runpy" in frames[0].filename):
        del frames[0]
    detail = "".join(
        [*traceback.format_list(frames[-12:]), *traceback.format_exception_only(error)]
    )
    message = f"the script stopped with {brief(error)}"
    return Finding(Kind.EXCEPTION, message, Verdict.CRASHED, detail=detail)
