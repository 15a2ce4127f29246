"""Search Inductor's and vLLM's own passes for miscompiles, with `fuzz` and `watch`.

    python -m tools.hunt [--seconds 30] [--only fuzz|watch] [--waive KIND] [NAME ...]

`fuzz` searches near each program of tools/hunt_programs.py. `watch` then judges a real compile of
it. The programs for vLLM need vLLM. docs/reference/found.md lists the confirmed finds.
"""

import argparse
import os
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch._inductor import compile_fx, config
from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad, reinplace
from torch._inductor.fx_utils import FakeTensorUpdater
from torch._inductor.pattern_matcher import stable_topological_sort

import vkpass
from tests.cases import vllm_passes
from tools.hunt_programs import PROGRAMS


def module_pass(name, function):
    def run(module):
        function(module)
        stable_topological_sort(module.graph)

    run.__name__ = name
    return vkpass.on_module(run)


def patterns(name, *matchers):
    return module_pass(name, lambda module: [matcher.apply(module.graph) for matcher in matchers])


def reinplace_ops(module):
    reinplace.reinplace_inplaceable_ops(FakeTensorUpdater(module), module.graph)
    post_grad.fix_auto_functionalized_dtype_views(module.graph)


@contextmanager
def aten_pipeline():
    """Inductor's joint and post-grad passes, taken out of the compile to run as a user's do."""
    passes = [
        post_grad.remove_noop_ops,
        module_pass("constant_fold_uniform_value", joint_graph.constant_fold_uniform_value),
        patterns("joint patterns", joint_graph.early_patterns, *joint_graph.pass_patterns),
        module_pass("view_to_reshape", post_grad.view_to_reshape),
        post_grad.remove_noop_ops,
        patterns("post-grad patterns", *post_grad.pass_patterns),
        module_pass("reinplace_inplaceable_ops", reinplace_ops),
        post_grad.decompose_auto_functionalized,
    ]
    with (
        config.patch(pattern_matcher=False, joint_graph_constant_folding=False),
        mock.patch.object(post_grad, "remove_noop_ops", lambda graph: None),
        mock.patch.object(compile_fx, "view_to_reshape", lambda module: None),
    ):
        yield passes, "post_grad"


@contextmanager
def pre_grad_pipeline():
    def pre_grad_passes(module):
        with config.patch(pattern_matcher=True, pre_grad_custom_pass=None):
            pre_grad.pre_grad_passes(module)

    pre_grad.lazy_init()
    with config.patch(pattern_matcher=False):
        yield [vkpass.on_module(pre_grad_passes)], "pre_grad"


def vllm_passes_of(pipeline):
    return [vllm_passes.load(name) for name in pipeline.removeprefix("vllm:").split()]


def fuzz(function, args, pipeline, options):
    with ExitStack() as stack:
        if pipeline.startswith("vllm:"):
            passes, stage = vllm_passes_of(pipeline), "post_grad"
        else:
            taken_out = {"aten": aten_pipeline, "pre_grad": pre_grad_pipeline}[pipeline]
            passes, stage = stack.enter_context(taken_out())
        given = {"seconds": options.seconds, "seed": options.seed, "waive": options.waive}
        return vkpass.fuzz(
            function, args, passes, stage=stage, allow_unchanged=True, keep_going=True, **given
        )


def watch(function, args, pipeline, options):
    hooks = vllm_passes_of(pipeline) if pipeline.startswith("vllm:") else None
    watching = vkpass.watch(seed=options.seed, waive=options.waive)
    with config.patch(post_grad_custom_post_pass=hooks), watching as watcher:
        torch.compile(function)(*args)
    return watcher.report


def describe(report):
    """What fired, then each finding with its program."""
    fired = dict.fromkeys(step.name for step in report.steps if step.verdict != "unchanged")
    yield f"  fired: {', '.join(fired) or 'nothing'}"
    findings = [(step.name, finding) for step in report.steps for finding in step.findings]
    for name, finding in [*findings, *(("the search", finding) for finding in report.findings)]:
        yield f"  {finding.verdict or 'warning'} {name} [{finding.kind}] {finding.message}"
        if (example := finding.counterexample) and example.program and finding.verdict:
            yield from (f"      {line}" for line in example.program.splitlines())


def cpu_seconds():
    return sum(os.times()[:4])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(PROGRAMS))
    parser.add_argument("--seconds", type=float, default=30, help="of fuzzing, for each program")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["fuzz", "watch"])
    parser.add_argument("--waive", action="append", metavar="KIND", help="to search past it")
    parser.add_argument("--reports", type=Path, metavar="FOLDER", help="for a JSON report of each")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"no program is called {unknown[0]}; there are {', '.join(PROGRAMS)}")
    if any(PROGRAMS[name][2].startswith("vllm:") for name in options.names):
        try:
            vllm_passes.config()
        except vkpass.UsageError as error:
            parser.error(str(error))
    if options.reports:
        options.reports.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for search in (s for s in (fuzz, watch) if options.only in (None, s.__name__)):
        totals = Counter()
        for name in options.names:
            function, arguments, pipeline, settings = PROGRAMS[name]
            torch.manual_seed(options.seed)
            started, used = time.monotonic(), cpu_seconds()
            with config.patch(settings):
                report = search(function, arguments(), pipeline, options)
            figures = Counter(report.figures)
            figures["refuted"] = sum(step.verdict == "refuted" for step in report.steps)
            figures["seconds"] = round(time.monotonic() - started)
            figures["CPU seconds"] = round(cpu_seconds() - used)
            totals.update(figures)
            heading = f"{search.__name__} {name}: {report.verdict}, {dict(figures)}"
            print(heading, *describe(report), sep="\n", flush=True)
            if options.reports:
                path = options.reports / f"{search.__name__}-{name}-{options.seed}.json"
                path.write_text(report.to_json())
        print(f"{search.__name__} on torch {torch.__version__}, in all: {dict(totals)}")


if __name__ == "__main__":
    main()
