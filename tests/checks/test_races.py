"""`check_memory` refutes two programs whose order changes a result, and nothing else."""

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
    ],
    ids=lambda kernel: kernel.__name__,
)
def test_ordered_or_harmless_accesses_raise_no_alarm(kernel):
    report = checked(kernel)
    assert report.ok and not report.steps[0].findings, report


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
