"""Checks inside the user's own group. As a script, this is one of two real gloo processes."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import vkpass
from tests.ranks.collectives import join_gloo
from tests.ranks.programs import aten, c10d, calls


def summing():
    group = dist.group.WORLD.group_name
    return lambda x: c10d.wait_tensor(c10d.all_reduce(x * 2, "sum", group))


@torch.library.custom_op("rank_tests::sums_unseen", mutates_args=())
def sums_unseen(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := x.clone())
    return total


sums_unseen.register_fake(lambda x: torch.empty_like(x))


def between_graphs(x):
    return torch.compiler.disable(sums_unseen)(x * 2).sin()


def reducing(how):
    def change_reduction(graph):
        for node in calls(graph, c10d.all_reduce):
            node.update_arg(1, how)

    return change_reduction


def doubling(op):
    def rewrite_doubling(graph):
        for node in calls(graph, aten.mul):
            if node.args[1] == 2:
                node.target, node.args = op, (node.args[0], node.args[0])

    return rewrite_doubling


PASSES = {
    "collective": reducing("max"),
    "sound": doubling(aten.add.Tensor),
    "faulty": doubling(aten.sub.Tensor),
}


def outcome(report):
    points = any("verify_ranks" in finding.message for finding in report.all_findings)
    return [str(report.verdict), points]


def alone():
    """The checks that one rank may run while the others do something else."""
    args = (torch.randn(6, 4),)
    found = {
        f"verify {name} {stage}": outcome(vkpass.verify(summing(), args, [each], stage=stage))
        for name, each in PASSES.items()
        for stage in ("aten", "post_grad")
    }
    report = vkpass.verify(between_graphs, args, [PASSES["sound"]], stage="post_grad")
    found["between graphs"] = outcome(report)
    found["fuzz"] = outcome(vkpass.fuzz(summing(), args, [PASSES["collective"]], programs=5))
    found["verify_ranks"] = outcome(
        vkpass.verify_ranks(lambda *_: (summing(), (torch.randn(4),)), [reducing("max")])
    )
    return found


def together():
    """The checks of a real compile, whose one call every rank makes."""
    x, change = torch.randn(6, 4), PASSES["collective"]
    torch._dynamo.reset()
    with torch._inductor.config.patch(post_grad_custom_post_pass=change), vkpass.watch() as watcher:
        torch.compile(summing())(x)
    torch._dynamo.reset()
    backend = vkpass.TestBackend(change)
    try:
        torch.compile(summing(), backend=backend)(x)
    except vkpass.VerificationError:
        return {"watch": outcome(watcher.report), "TestBackend": outcome(backend.report)}
    return {}


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    join_gloo(rank, 2, folder)
    found = together() | alone() if rank == 0 else {}
    if rank == 1:  # Anything else that rank 0 sent would meet these calls, or have no partner.
        for _ in range(2):
            dist.all_reduce(torch.zeros(6, 4), dist.ReduceOp.MAX)
    dist.all_reduce(last := torch.tensor([rank + 1.0]))
    Path(folder, f"{rank}.json").write_text(json.dumps(found | {"last": last.item()}))
    dist.destroy_process_group()
