"""Two programs whose order changes a result are refuted, and nothing else is."""

import pytest
import torch
import triton
import triton.language as tl

import vkpass


@triton.jit
def lost_update(Out, X, Lock):
    old = tl.load(Out)
    tl.store(Out, old + 1)


@triton.jit
def unequal_stores(Out, X, Lock):
    tl.store(Out + tl.program_id(0) // 2, tl.load(X + tl.program_id(0)))


@triton.jit
def shifts_in_place(Out, X, Lock):
    value = tl.load(X + tl.program_id(0))
    tl.store(X + tl.program_id(0) + 1, value)


@triton.jit
def first_program_clears(Out, X, Lock):
    if tl.program_id(0) == 0:
        tl.store(Out, 0.0)
    tl.atomic_add(Out, tl.load(X + tl.program_id(0)))


@triton.jit
def wide_store_over_narrow(Out, X, Lock):
    tl.store(Out + 2 * tl.program_id(0) + 1, 1.0)
    tl.store(Out.to(tl.pointer_type(tl.int64)) + tl.program_id(0) + 1, 0)


@triton.jit
def acquire(Lock):
    while tl.atomic_cas(Lock, 0, 1) == 1:
        pass


@triton.jit
def updates_after_unlocking(Out, X, Lock):
    acquire(Lock)
    tl.atomic_xchg(Lock, 0)
    old = tl.load(Out)
    tl.store(Out, old + 1)


@triton.jit
def each_has_its_own_lock(Out, X, Lock):
    acquire(Lock + tl.program_id(0))
    old = tl.load(Out)
    tl.store(Out, old + 1)
    tl.atomic_xchg(Lock + tl.program_id(0), 0)


@triton.jit
def one_stores_another_value(Out, X, Lock):
    tl.store(Out, (tl.program_id(0) == 3).to(tl.float32))


@triton.jit
def small_beside_an_atomic(Out, X, Lock):
    tl.atomic_add(Out + 1, 1e6)
    tl.store(Out, tl.load(Out) + 1)


@triton.jit
def never_takes_the_lock(Out, X, Lock):
    while tl.atomic_cas(Lock, 0, 0) == 1:
        pass
    tl.store(Out, tl.load(Out) + 1)
    tl.atomic_xchg(Lock, 0)


@triton.jit
def reads_before_locking(Out, X, Lock):
    old = tl.load(Out)
    acquire(Lock)
    tl.store(Out, old + 1)
    tl.atomic_xchg(Lock, 0)


@triton.jit
def sums_one_ticket_early(Out, X, Lock):
    tl.store(Out + tl.program_id(0), tl.load(X + tl.program_id(0)))
    if tl.atomic_add(Lock, 1) == tl.num_programs(0) - 2:
        tl.store(Out + 8, tl.sum(tl.load(Out + tl.arange(0, 8))))


@triton.jit
def queued_tiles_overlap(Out, X, Lock):
    tile = tl.atomic_add(Lock, 1)
    while tile < 16:
        tl.store(Out + tile // 2, tl.load(Out + tile // 2) + tl.load(X + tile))
        tile = tl.atomic_add(Lock, 1)


@triton.jit
def queued_tiles(Out, X, Lock):
    tile = tl.atomic_add(Lock, 1)
    while tile < 16:
        tl.store(Out + tile, tl.load(Out + tile) + tl.load(X + tile))
        tile = tl.atomic_add(Lock, 1)


@triton.jit
def tickets_beside_equal_stores(Out, X, Lock):
    tl.store(Out + 31, 5.0)
    tl.store(Out + tl.atomic_add(Lock, 1), tl.load(X + tl.program_id(0)) * tl.load(Out + 31))


@triton.jit
def peeks_before_an_atomic(Out, X, Lock):
    value = tl.load(X + tl.program_id(0)) + 2
    if value > tl.load(Out):
        tl.atomic_max(Out, value)


@triton.jit
def unlocks_with_a_store(Out, X, Lock):
    acquire(Lock)
    tl.store(Out, tl.load(Out) * 2 + tl.program_id(0))
    tl.store(Lock, 0)


@triton.jit
def locks_with_a_store(Out, X, Lock):
    while tl.load(Lock, volatile=True) == 1:
        pass
    tl.store(Lock, 1)
    tl.store(Out, tl.load(Out) + 1)
    tl.atomic_xchg(Lock, 0)


@triton.jit
def sums_with_atomics(Out, X, Lock):
    tl.atomic_add(Out, tl.load(X + tl.program_id(0)))


@triton.jit
def equal_stores(Out, X, Lock):
    tl.store(Out, tl.load(X))
    tl.store(Out + 1 + tl.program_id(0), tl.load(Out))


@triton.jit
def under_a_lock(Out, X, Lock):
    acquire(Lock)
    tl.store(Out, tl.load(Out) * 2 + tl.program_id(0))
    tl.atomic_xchg(Lock, 0)


@triton.jit
def last_program_sums(Out, X, Lock):
    tl.store(Out + tl.program_id(0), tl.load(X + tl.program_id(0)))
    if tl.atomic_add(Lock, 1) == tl.num_programs(0) - 1:
        tl.store(Out + 8, tl.sum(tl.load(Out + tl.arange(0, 8))))


@triton.jit
def waits_for_the_one_before(Out, X, Lock):
    p = tl.program_id(0)
    while tl.load(Lock, volatile=True) != p:
        pass
    tl.store(Out + p + 1, tl.load(Out + p) * 2)
    tl.atomic_add(Lock, 1)


@triton.jit
def ignores_what_it_read(Out, X, Lock):
    lanes = tl.arange(0, 2)
    pair = tl.load(X + tl.program_id(0) + lanes)
    tl.store(X + tl.program_id(0), tl.sum(tl.where(lanes == 0, pair * 2, 0)))


def checked(kernel, programs=8):
    def launch(x):
        out, lock = torch.ones(32), torch.zeros(8, dtype=torch.int32)
        kernel[(programs,)](out, x, lock)
        return out, x

    return vkpass.check_memory(launch, (torch.randn(32),), out_arguments=[])


@pytest.mark.parametrize(
    ("kernel", "lines"),
    [
        (lost_update, ["tl.store(Out, old + 1)", "old = tl.load(Out)"]),
        (unequal_stores, ["tl.store(Out +"]),
        (shifts_in_place, ["tl.store(X +", "value = tl.load"]),
        (first_program_clears, ["tl.store(Out, 0.0)", "tl.atomic_add"]),
        (wide_store_over_narrow, ["1.0)", "tl.int64"]),
        (updates_after_unlocking, ["tl.store(Out, old + 1)"]),
        (each_has_its_own_lock, ["tl.store(Out, old + 1)"]),
        (one_stores_another_value, ["program (3, 0, 0)"]),
        (small_beside_an_atomic, ["tl.load(Out) + 1"]),
        (never_takes_the_lock, ["tl.load(Out) + 1"]),
        (reads_before_locking, ["tl.store(Out, old + 1)", "old = tl.load(Out)"]),
        (sums_one_ticket_early, ["tl.store(Out + tl.program_id(0)", "tl.sum"]),
        (queued_tiles_overlap, ["tile // 2"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_race_is_refuted_with_both_lines(kernel, lines):
    (finding,) = checked(kernel).steps[0].findings
    assert (finding.kind, finding.verdict) == ("race", "refuted")
    assert all(line in finding.message for line in lines), finding.message
    checked(kernel, programs=1).assert_ok()


@pytest.mark.parametrize(
    "kernel",
    [
        sums_with_atomics,
        equal_stores,
        under_a_lock,
        last_program_sums,
        waits_for_the_one_before,
        ignores_what_it_read,
        queued_tiles,
        tickets_beside_equal_stores,
        peeks_before_an_atomic,
        unlocks_with_a_store,
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_ordered_or_harmless_accesses_raise_no_alarm(kernel):
    report = checked(kernel)
    assert report.ok and not report.steps[0].findings, report


def test_a_lock_that_is_taken_with_a_store_is_not_passed():
    (finding,) = checked(locks_with_a_store).steps[0].findings
    assert finding.verdict == "unknown" and "tl.store(Lock, 1)" in finding.message


def summing(kernel):
    def total(x):
        kernel[(len(x),)](out := x.new_zeros(()), x, None)
        return out

    return total


@pytest.mark.parametrize("check", [vkpass.verify_rewrite, vkpass.compare])
def test_a_rewrite_may_not_bring_in_a_race_that_lockstep_hides(check):
    x, racy = torch.randn(8), summing(first_program_clears)
    (finding,) = check(torch.sum, racy, (x,)).all_findings
    assert (finding.kind, finding.verdict) == ("race", "refuted")
    check(torch.sum, summing(sums_with_atomics), (x,)).assert_ok()
    check(lambda x: racy(x) * 2, lambda x: racy(x * 2), (x,)).assert_ok()


@triton.jit
def scatter_kernel(Out, X, Index):
    tl.store(Out + tl.load(Index + tl.program_id(0)), tl.load(X + tl.program_id(0)))


@triton.jit
def other_scatter_kernel(Out, X, Index):
    value = tl.load(X + tl.program_id(0))
    tl.store(Out + tl.load(Index + tl.program_id(0)), value)


def test_an_index_that_the_original_writes_twice_is_no_new_race():
    def scatter(x, index):
        scatter_kernel[(len(x),)](out := torch.zeros_like(x), x, index)
        return out

    def original(x, index):
        return torch.zeros_like(x).index_copy(0, index, x)

    def other_kernel(x, index):
        other_scatter_kernel[(len(x),)](out := torch.zeros_like(x), x, index)
        return out

    args = torch.randn(3), torch.tensor([2, 0, 2])
    for before in (original, other_kernel):
        vkpass.verify_rewrite(before, scatter, args).assert_ok()


@triton.jit
def reverse_kernel(Out, X):
    tl.store(Out + tl.program_id(0), tl.load(X + 3 - tl.program_id(0)))


def test_two_arguments_may_be_one_tensor():
    def reverse(out, x):
        reverse_kernel[(4,)](out, x)

    x = torch.randn(4)
    vkpass.check_memory(reverse, (torch.randn(4), x)).assert_ok()
    assert vkpass.check_memory(reverse, (x, x)).steps[0].findings[0].kind == "race"


@triton.jit
def split_sum_kernel(Out, X, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(Out + i) + tl.load(X + tl.program_id(1) * tl.num_programs(0) * BLOCK + i)
    tl.store(Out + i, total)


def test_a_lost_update_is_found_between_programs_of_different_batches():
    def split_sum(x):
        split_sum_kernel[4, 2](out := torch.zeros_like(x[0]), x, 2**15)
        return out

    report = vkpass.check_memory(split_sum, (torch.ones(2, 2**17, dtype=torch.int32),))
    assert report.steps[0].findings[0].kind == "race"
