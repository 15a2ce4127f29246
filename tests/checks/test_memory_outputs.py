"""Arguments that are overwritten in part: outputs are not ok, and caches are."""

import pytest
import torch
import triton
import triton.language as tl

import vkpass


@triton.jit
def increment_kernel(Out, X, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(X + i, mask=i < n, other=0) + 1, mask=i < n)


def incrementer(blocks, finish):
    def increment(out, x):
        increment_kernel[(blocks(len(x), 64),)](out, x, len(x), BLOCK=64)
        return finish(out)

    return increment


def kinds(report):
    return [finding.kind for finding in report.steps[0].findings]


@pytest.mark.parametrize(
    ("size", "dtype", "finish", "verdict"),
    [
        (100, torch.float32, lambda out: out, "refuted"),
        (40, torch.float32, lambda out: out, "refuted"),  # a grid without programs
        (100, torch.bfloat16, lambda out: out.view(10, 10), "refuted"),
        (100, torch.int8, lambda out: {"sum": out.sum()}, "refuted"),
        (100, torch.float32, lambda out: None, "unknown"),
    ],
)
def test_a_grid_that_rounds_down_is_not_ok(size, dtype, finish, verdict, device):
    args = [torch.zeros(size, dtype=dtype, device=device) for _ in range(2)]
    vkpass.check_memory(incrementer(triton.cdiv, finish), args).assert_ok()
    short = incrementer(lambda n, block: n // block, finish)
    report = vkpass.check_memory(short, args)
    assert (report.verdict, kinds(report)) == (verdict, ["uninitialised"])
    assert vkpass.check_memory(short, args, out_arguments=[]).ok


def stored(write):
    """A function that writes to its first argument and returns it."""

    def store(target, *inputs):
        place, values = write(*inputs)
        target[place] = values
        return target

    return store


def inputs_for(specs):
    return [torch.randn(spec) if isinstance(spec, tuple) else spec for spec in specs]


ALL = slice(None)
SLOTS = torch.tensor([5, 0, -1, 9])

OUTPUTS = {
    "rows of a product": (lambda a, b: (slice(4), a[:4] @ b), (6, 3), (6, 5), (5, 3)),
    "as many rows as the inner size": (lambda a, b: (slice(4), a[:4] @ b), (6, 3), (6, 4), (4, 3)),
    "one row of a norm": (lambda x, w: (0, x[0] * w), (6, 8), (6, 8), (8,)),
    "a reduction": (lambda x: (slice(4), x[:4].sum(1)), (6,), (6, 4)),
    "columns of a gate": (lambda x: ((ALL, slice(4)), x[:, :4] * x[:, 6:10]), (4, 6), (4, 12)),
    "a lookup": (lambda w, i: (slice(2), w[i[:2]]), (3, 8), (9, 8), torch.tensor([0, 1, 2])),
    "a fill": (lambda: (slice(4), 1.0), (6,)),
    "the first row skipped": (lambda x: (slice(1, None), x[1:]), (6, 8), (6, 8)),
}

CACHES = {
    "fixed slots": (lambda x: (slice(3), x), (16, 8), (3, 8)),
    "one slot": (lambda x: (2, x), (8, 8), (8,)),
    "a capacity equal to the width": (lambda k, v: (slice(2), k + v), (8, 8), (2, 8), (2, 8)),
    "a position": (lambda x, table, p: (slice(p, p + 2), x * table[p]), (8, 4), (2, 4), (8, 4), 3),
    "heads": (lambda k: ((ALL, ALL, slice(4, 5)), k), (2, 4, 8, 8), (2, 4, 1, 8)),
    "a projection": (lambda x, w: (slice(3), x @ w), (16, 8), (3, 4), (4, 8)),
    "padded slots": (lambda x, s: (s[s >= 0], x[s >= 0]), (16, 16), (4, 16), SLOTS),
    "pages": (
        lambda x, s: ((s[s >= 0] // 4, ALL, s[s >= 0] % 4), x[s >= 0]),
        *((3, 7, 4), (4, 7), SLOTS),
    ),
    "a mask": (lambda x, mask: (mask, x[mask]), (4, 8), (4, 8), SLOTS > 0),
    "zeroed padding": (lambda: ((ALL, slice(5, None)), 0.0), (4, 8)),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_that_is_written_in_part_is_not_ok(name):
    write, *specs = OUTPUTS[name]
    report = vkpass.check_memory(stored(write), inputs_for(specs))
    assert not report.ok and kinds(report) == ["uninitialised"]


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_that_is_updated_and_returned_is_ok(name):
    write, *specs = CACHES[name]
    report = vkpass.check_memory(stored(write), inputs_for(specs))
    assert report.ok and not kinds(report)


@pytest.mark.parametrize("length", [0, 4])
def test_a_cache_may_keep_its_own_length(length):
    def append(cache, x):
        start = int(cache["length"])
        cache["keys"][:, start : start + len(x)] = x.view(2, 2, 8)
        cache["length"] += len(x)
        return cache["keys"].sum(1)

    cache = {"keys": torch.zeros(2, 16, 8), "length": torch.tensor(length)}
    vkpass.check_memory(append, (cache, torch.randn(2, 16))).assert_ok()


def test_an_update_that_reads_the_old_values_is_no_output():
    args = torch.zeros(8), torch.ones(8)
    assert vkpass.check_memory(lambda state, x: state[:4].add_(x[:4]), args).ok


def test_the_last_of_many_arguments_counts():
    def fill(outs, x):
        for number, out in enumerate(outs):
            out[: 8 - number // 11] = x[: 8 - number // 11]
        return outs

    assert not vkpass.check_memory(fill, ([torch.zeros(8) for _ in range(12)], torch.ones(8))).ok
