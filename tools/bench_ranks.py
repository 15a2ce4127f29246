"""The cost of `verify_ranks`: by the number of ranks, against a gloo launch, and on Llama-70B.

Exits with 1 if a target is missed. Times are CPU time. The gloo processes use loopback only.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx

aten, c10d = torch.ops.aten, torch.ops._c10d_functional

WORLD_SIZES = (2, 4, 8, 16, 32, 64)
TOKENS = 64
LEAST_SPEEDUP = 10


def check(met: bool, text: str) -> bool:
    print(f"{'ok    ' if met else 'MISSED'}  {text}", flush=True)
    return met


def build(rank: int, world_size: int) -> tuple:
    """A row-parallel layer, a residual add and a norm."""
    group = dist.group.WORLD.group_name

    def model(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        hidden = c10d.wait_tensor(c10d.all_reduce(x @ weight, "sum", group)) + residual
        return hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + 1e-6)

    residual = torch.randn(TOKENS, 16, generator=torch.Generator().manual_seed(2**20))
    return model, (torch.randn(TOKENS, 8), torch.randn(8, 16), residual)


def sequence_parallel(graph: Graph) -> None:
    (reduce,) = graph.find_nodes(op="call_function", target=c10d.all_reduce.default)
    (wait,), output = reduce.users, graph.output_node()
    (add,), (normed,) = wait.users, output.all_input_nodes
    (product, how, group), size = reduce.args, dist.get_world_size()
    reduce.target, reduce.args = c10d.reduce_scatter_tensor.default, (product, how, size, group)
    with graph.inserting_before(add):
        rows = add.args[1], 0, TOKENS // size * dist.get_rank(), TOKENS // size
        add.update_arg(1, graph.call_function(aten.narrow.default, rows))
    with graph.inserting_before(output):
        gather = graph.call_function(c10d.all_gather_into_tensor.default, (normed, size, group))
        output.replace_input_with(normed, graph.call_function(c10d.wait_tensor.default, (gather,)))


def gloo_rank(rank: int, folder: str) -> None:
    """The least that a launch can do: trace, run the pass, and compare on one input."""
    dist.init_process_group(
        "gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2
    )
    torch.manual_seed(rank)
    model, args = build(rank, 2)
    module = make_fx(model, tracing_mode="fake")(*args)
    sequence_parallel(module.graph)
    module.recompile()
    torch.testing.assert_close(module(*args), model(*args))
    dist.destroy_process_group()


def launch_seconds(*commands: list[str]) -> float:
    """The mean CPU time of the processes, which is at most the wall time with a core for each."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    start = sum(os.times()[2:4])
    started = [subprocess.Popen([sys.executable, __file__, *each], env=env) for each in commands]
    if any([process.wait() for process in started]):  # noqa: C419 (wait for all)
        sys.exit("a process failed")
    return (sum(os.times()[2:4]) - start) / len(commands)


def seconds(function: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return statistics.median(times)


def verify(world_size: int) -> None:
    import vkpass

    vkpass.verify_ranks(build, [sequence_parallel], world_size=world_size).assert_ok()


def scaling() -> list[bool]:
    verify(2)
    times = {size: seconds(partial(verify, size), 5 if size < 16 else 1) for size in WORLD_SIZES}
    for size, spent in times.items():
        print(f"{size:3} ranks: {spent:.2f} s, {1000 * spent / size:.0f} ms for each")
    with tempfile.TemporaryDirectory() as folder:
        gloo = launch_seconds(*(["--gloo-rank", str(rank), folder] for rank in range(2)))
    print(f"a new process that imports torch and checks 2 ranks: {launch_seconds(['once']):.1f} s")
    growth, ratio = times[64] / times[2], gloo / times[2]
    return [
        check(growth <= 32, f"64 ranks cost {growth:.1f} times as much as 2 (at most 32)"),
        check(
            ratio >= LEAST_SPEEDUP, f"a gloo launch takes {gloo:.1f} s, {ratio:.1f} times as long"
        ),
    ]


def llama() -> list[bool]:
    import vkpass
    from vkpass.models import decoder

    start = time.process_time()
    options = {"world_size": 8, "stage": "functional"}
    report = vkpass.verify_ranks(decoder.llama_70b, ["sequence-parallel"], **options)
    unit = 2**30 if sys.platform == "darwin" else 2**20
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    print(report)
    text = f"Llama-70B at 8 ranks: {time.process_time() - start:.0f} s, {gigabytes:.2f} GB"
    return [check(report.ok, text)]


def main() -> None:
    parts = {"scaling": scaling, "llama": llama, "once": lambda: verify(2) or []}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="scaling")
    parser.add_argument("--gloo-rank", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.gloo_rank:
        gloo_rank(int(arguments.gloo_rank[0]), arguments.gloo_rank[1])
    else:
        sys.exit(not all(parts[arguments.part]()))


if __name__ == "__main__":
    main()
