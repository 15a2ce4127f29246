"""How `vkpass ci` scales: 200 small cases against 20, its memory, and -j 2 against -j 1.

    python tools/bench_ci.py

It needs Linux and two idle cores, and exits 1 if a figure misses its target.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FEW, MANY = 20, 200

PROJECT = """
import torch

def build(width):
    def layer(x, weight):
        return torch.nn.functional.silu(x @ weight) * 2 + x

    return layer, (torch.randn(8, width), torch.randn(width, width))

def double_by_adding(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
        if node.args[1] == 2:
            node.target, node.args = torch.ops.aten.add.Tensor, (node.args[0], node.args[0])
"""

CASE = """
[[case]]
name = "case-{number}"
model = "project.py:build"
passes = ["project.py:double_by_adding"]
stage = "post_grad"
arguments = {{ width = {width} }}
"""


@dataclass
class Run:
    seconds: float
    """The whole command, start-up included."""
    seconds_each: float
    """From one case's report to the next, so that start-up cannot flatter the larger suite."""
    megabytes: float
    """The parent and its workers together, near the end of the run."""


def proportional_megabytes(pid: int) -> float:
    """The heap of a process and its children. A page that they share counts once."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    own = next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:")) / 1024
    parents = {path.parent.name: parent_of(path) for path in Path("/proc").glob("[0-9]*/stat")}
    children = [int(child) for child, parent in parents.items() if parent == pid]
    return own + sum(map(proportional_megabytes, children))


def parent_of(stat: Path) -> int | None:
    try:
        return int(stat.read_text().rpartition(")")[2].split()[1])
    except OSError:  # it has just ended
        return None


def run(folder: Path, cases: int, jobs: int) -> Run:
    tables = (CASE.format(number=n, width=16 + n % FEW) for n in range(cases))
    (folder / "vkpass.toml").write_text("".join(tables))
    (folder / "vkpass-baseline.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "vkpass", "ci", "--update", "-j", str(jobs)]
    started, arrivals, megabytes = time.perf_counter(), [], 0.0
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith("verify case-"):
                arrivals.append(time.perf_counter())
                if jobs == 1 and len(arrivals) == cases - 3:
                    megabytes = proportional_megabytes(process.pid)
    if process.returncode or len(arrivals) != cases:
        sys.exit(f"vkpass ci exited {process.returncode} after {len(arrivals)} of {cases} cases")
    each = (arrivals[-1] - arrivals[0]) / (cases - 1)
    return Run(time.perf_counter() - started, each, megabytes)


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "project.py").write_text(PROJECT)
        few, many, parallel = run(folder, FEW, 1), run(folder, MANY, 1), run(folder, MANY, 2)
    for label, result in ((f"{FEW} cases", few), (f"{MANY} cases", many)):
        each = f"{result.seconds_each * 1000:4.0f} ms each"
        print(f"{label:16} {result.seconds:6.1f} s in all, {each}, {result.megabytes:.0f} MB")
    print(f"{f'{MANY} cases, -j 2':16} {parallel.seconds:6.1f} s in all")
    cost = many.seconds_each / few.seconds_each
    memory = many.megabytes / few.megabytes
    speedup = many.seconds / parallel.seconds
    print(f"cost of each case, {MANY} against {FEW}: {cost:.2f}x (target: at most 1.2)")
    print(f"memory, {MANY} against {FEW}:            {memory:.2f}x (target: at most 1.1)")
    print(f"speed of -j 2 against -j 1:        {speedup:.2f}x (target: at least 1.5)")
    return 0 if cost <= 1.2 and memory <= 1.1 and speedup >= 1.5 else 1


if __name__ == "__main__":
    sys.exit(main())
