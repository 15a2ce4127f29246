"""A call of each collective that gloo offers. As a script, this is one real gloo process."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

c10d = torch.ops._c10d_functional
REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


def example(rank):
    """Small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(1, 30, (6, 4), generator=torch.Generator().manual_seed(rank)).float() * 6


def programs():
    """Functions of one tensor, by name, for the rank that this process is."""
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD.group_name
    last, ranks, wait = size - 1, range(size), c10d.wait_tensor
    ends = dist.new_group([0, last])
    sends, receives = [rank + peer * 2 % 3 for peer in ranks], [p + rank * 2 % 3 for p in ranks]

    def reducing(how):
        def reduced(x):
            x = x.long() if how.startswith("b") else x
            dist.all_reduce(own := x.clone(), getattr(dist.ReduceOp, how.upper()))
            return own, wait(c10d.all_reduce(x, how, group))

        return reduced

    def in_place(call, *shapes):
        """Calls `call` with a copy of the input and a buffer of each shape, and returns them."""

        def program(x):
            tensors = x.clone(), *(x.new_zeros(shape) for shape in shapes)
            call(*tensors)
            return tensors

        return program

    def waited(tensors):
        return [wait(tensor) for tensor in tensors]

    def uneven(x):
        return x.repeat(2, 1)[: sum(sends)].clone()

    def reduce(x):
        dist.reduce(own := x.clone(), last)
        return own if rank == last else ()  # The other ranks' buffers are unspecified.

    def ring(x, received):
        started = dist.isend(x[: rank + 1].clone(), (rank + 1) % size, tag=3)
        dist.recv(received, (rank - 1) % size, tag=3)
        started.wait()

    def batch(x, received):
        send = dist.P2POp(dist.isend, x, (rank - 1) % size)
        for work in dist.batch_isend_irecv(
            [send, dist.P2POp(dist.irecv, received, (rank + 1) % size)]
        ):
            work.wait()

    def from_last(x, received):
        if rank == last:
            dist.send(x, 0)
        elif rank == 0:
            dist.recv(received, last)

    def among_ends(x, gathered):
        if rank in (0, last):
            dist.all_gather_into_tensor(gathered, x, group=ends)
            dist.broadcast(x, last, group=ends)

    def coalesced(call):
        def program(x, one, other):
            with dist._coalescing_manager():
                call(one, x)
                call(other, x + 1)

        return program

    def functional_ring(x):
        sent = c10d.isend(x, (rank + 1) % size, 0, group)
        received = wait(c10d.irecv(torch.zeros_like(x), (rank - 1) % size, 0, group))
        wait(sent)
        return received

    whole, part, each = (6 * size, 4), (6 // size, 4), [(6, 4)] * size
    table = {f"all_reduce {how}": reducing(how) for how in REDUCTIONS}
    table |= {
        "reduce": reduce,
        "broadcast": in_place(lambda x: dist.broadcast(x, last)),
        "all_reduce_coalesced": in_place(
            lambda x, y: dist.all_reduce_coalesced([x, y.add_(rank)]), 3
        ),
        "all_gather": in_place(lambda x, *out: dist.all_gather(list(out), x), *each),
        "all_gather_into_tensor": in_place(lambda x, y: dist.all_gather_into_tensor(y, x), whole),
        "all_gather_coalesced": in_place(
            lambda x, *out: dist.all_gather_coalesced(
                [[a, b] for a, b in zip(out[:size], out[size:], strict=True)], [x, x[0] + 1]
            ),
            *each,
            *[4] * size,
        ),
        "gather": in_place(
            lambda x, *out: dist.gather(x, list(out) if rank == last else None, last), *each
        ),
        "scatter": in_place(
            lambda x, y: dist.scatter(y, list(x.chunk(size)) if rank == last else None, last), part
        ),
        "reduce_scatter": in_place(lambda x, y: dist.reduce_scatter(y, list(x.chunk(size))), part),
        "uneven reduce_scatter": in_place(
            lambda x, y: dist.reduce_scatter(y, [x[: peer + 1].clone() for peer in ranks]),
            (rank + 1, 4),
        ),
        "reduce_scatter_tensor": in_place(lambda x, y: dist.reduce_scatter_tensor(y, x), part),
        "all_to_all": in_place(
            lambda x, *out: dist.all_to_all(list(out), list(x.chunk(size))), *[part] * size
        ),
        "all_to_all_single": in_place(lambda x, y: dist.all_to_all_single(y, x), (6, 4)),
        "uneven all_to_all_single": in_place(
            lambda x, y: dist.all_to_all_single(y, uneven(x), receives, sends), (sum(receives), 4)
        ),
        "coalesced gathers": in_place(coalesced(dist.all_gather_into_tensor), whole, whole),
        "coalesced scatters": in_place(coalesced(dist.reduce_scatter_tensor), part, part),
        "barrier": in_place(lambda x: dist.barrier()),
        "send and recv": in_place(from_last, (6, 4)),
        "uneven isend": in_place(ring, ((rank - 1) % size + 1, 4)),
        "batch_isend_irecv": in_place(batch, (6, 4)),
        "subgroup": in_place(among_ends, (12, 4)),
    }
    if hasattr(c10d, "isend"):
        table["functional isend"] = functional_ring
    return table | {
        f"functional {name}": program
        for name, program in {
            "all_reduce_": lambda x: wait(c10d.all_reduce_(x.clone(), "sum", group)),
            "all_reduce_coalesced": lambda x: waited(
                c10d.all_reduce_coalesced([x, x[0] + 1], "max", group)
            ),
            "all_reduce_coalesced_": lambda x: waited(
                c10d.all_reduce_coalesced_([x + 1, x[0] + 1], "sum", group)
            ),
            "broadcast": lambda x: wait(c10d.broadcast(x, last, group)),
            "broadcast_": lambda x: wait(c10d.broadcast_(x.clone(), last, group)),
            "all_gather": lambda x: wait(c10d.all_gather_into_tensor(x, size, group)),
            "all_gather of a transpose": lambda x: wait(
                c10d.all_gather_into_tensor(x.t(), size, group)
            ),
            "all_reduce of a transpose": lambda x: wait(c10d.all_reduce(x.t(), "sum", group)),
            "all_gather_out": lambda x: wait(
                c10d.all_gather_into_tensor_out(x, size, group, out=x.new_empty(whole))
            ),
            "all_gather_coalesced": lambda x: waited(
                c10d.all_gather_into_tensor_coalesced([x, x[0] + 1], size, group)
            ),
            "reduce_scatter": lambda x: wait(c10d.reduce_scatter_tensor(x, "avg", size, group)),
            "reduce_scatter_coalesced": lambda x: waited(
                c10d.reduce_scatter_tensor_coalesced([x, x[:, 0] + 1], "sum", size, group)
            ),
            "uneven all_to_all_single": lambda x: wait(
                c10d.all_to_all_single(uneven(x), receives, sends, group)
            ),
            "shard_dim_alltoall": lambda x: wait(
                torch.ops._dtensor.shard_dim_alltoall(x, 1, 0, group)
            ),
        }.items()
    }


def join_gloo(rank, size, folder):
    """The store is a file, and the caller has set GLOO_SOCKET_IFNAME to the loopback device."""
    store, timeout = dist.FileStore(f"{folder}/store{size}", size), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def results(rank):
    """What each program returns. One that an older gloo lacks is left out."""
    found = {}
    for name, program in programs().items():
        try:
            found[name] = program(example(rank))
        except Exception as error:
            if torch.__version__ >= "2.13":
                raise
            print(f"left out {name}: {error}", file=sys.stderr)
    return found


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    for size in (size for size in (3, 2) if rank < size):
        join_gloo(rank, size, folder)
        torch.save(results(rank), f"{folder}/{rank} of {size}.pt")
        dist.barrier()
        dist.destroy_process_group()
