"""Audit Inductor or vLLM with one worker, and count coverage and CPU time by group of patterns.

    python -m tools.bench_audit RESULTS.jsonl [--vllm] [--reproducers FOLDER] [TEXT ...]

Each result is added to the file at once, and a second run goes on where the first one stopped.
"""

import argparse
import json
import math
import os
from collections import Counter, defaultdict
from pathlib import Path

import torch

from vkpass.auditing.catalogue import selected
from vkpass.auditing.examining import Plan
from vkpass.auditing.running import Work, outcomes
from vkpass.options import Options
from vkpass.programs.job import Job
from vkpass.results.serial import to_plain


def group_of(pattern):
    pass_name, _, name = pattern.name.partition(": ")
    group = (
        name.partition(".")[0].partition("#")[0] if "." in name or "mkldnn" in name else pass_name
    )
    return f"{group} (lowerings)" if pattern.is_lowering else group


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def cpu_seconds():
    """Of this process and its workers, dead or alive."""
    total = sum(os.times()[:4])
    for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        fields = Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split()
        total += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    return total


def run(arguments):
    job = Job("vllm" if arguments.vllm else "inductor", [], Options())
    work = Work(Plan(job.options, torch.device("cpu"), folder=arguments.reproducers))
    done = {row["step"]["name"] for row in rows_in(arguments.results)}
    with work.collected(job) as patterns:
        chosen = [
            p for p in selected(list(patterns.values()), arguments.texts) if p.name not in done
        ]
        used = cpu_seconds()
        for outcome in (
            outcomes(job, work, chosen, jobs=1, timeout=900, until=math.inf) if chosen else ()
        ):
            used, before = cpu_seconds(), used
            row = {"group": group_of(patterns[outcome.step.name]), "seconds": used - before}
            with arguments.results.open("a") as file:
                print(json.dumps(row | to_plain(outcome)), file=file)


def summarise(rows):
    groups = defaultdict(Counter)
    for row in rows:
        counts = {"patterns": 1, "fired": row["fired"], "programs": row["programs"]}
        for group in (row["group"], "~all"):
            groups[group].update(counts, seconds=row["seconds"], **{row["step"]["verdict"]: 1})
    for group, counts in sorted(groups.items()):
        print(f"{group}: {', '.join(f'{name} {count:.0f}' for name, count in counts.items())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("texts", nargs="*", metavar="TEXT")
    parser.add_argument("--vllm", action="store_true")
    parser.add_argument("--reproducers", type=Path, metavar="FOLDER")
    given = parser.parse_intermixed_args()
    run(given)
    summarise(rows_in(given.results))
