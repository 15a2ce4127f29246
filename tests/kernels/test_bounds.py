import random

import pytest
import torch
import triton
import triton.language as tl

from vkpass import kernels
from vkpass.results import OutOfBounds, Undecidable


@pytest.fixture(autouse=True)
def _interpreter():
    with kernels.cpu_triton():
        yield


@triton.jit
def poke(pointer, offset):
    tl.store(pointer + offset, 1)


@triton.jit
def access_kernel(X, Other, offset, HOW: tl.constexpr):
    if HOW == "load":
        tl.load(X + offset)
    elif HOW == "atomic":
        tl.atomic_add(X + offset, 1)
    else:
        poke(X, offset)


@pytest.mark.parametrize("how", ["load", "atomic", "store"])
@pytest.mark.parametrize("offset", [8, -1, 2**40, -(2**45)])
def test_an_access_outside_is_stopped(how, offset):
    x = torch.zeros(8)
    access_kernel[(1,)](x, None, 7, how)
    with pytest.raises(OutOfBounds, match=f"byte offset {4 * offset} of argument X"):
        access_kernel[(1,)](x, None, offset, how)


@pytest.mark.parametrize("offset", [2**50, 2**60 + 5, 2**49 + 3])
def test_an_offset_that_spoils_the_whole_pointer_is_stopped(offset):
    with pytest.raises(OutOfBounds):
        access_kernel[(1,)](torch.zeros(8), torch.zeros(8), offset, "store")


def test_the_source_line_is_that_of_the_innermost_helper():
    with pytest.raises(OutOfBounds) as raised:
        access_kernel[(1,)](torch.zeros(8), None, 8, "store")
    line = poke.fn.__code__.co_firstlineno + 2
    assert raised.value.source == f"test_bounds.py:{line}: tl.store(pointer + offset, 1)"


def test_a_jump_into_another_argument_is_stopped_before_it_writes():
    x, other = torch.zeros(2, 8)
    with pytest.raises(OutOfBounds, match="argument X"):
        access_kernel[(1,)](x, other, 9, "store")
    assert not other.any()


def test_exactly_the_elements_of_a_view_can_be_reached():
    rng = random.Random(0)
    for _ in range(12):
        numbered = torch.arange(60.0).view(3, 4, 5)
        cuts = tuple(slice(rng.randrange(2), None, rng.randint(1, 2)) for _ in range(3))
        view = numbered[cuts].permute(rng.sample(range(3), 3))[None].expand(2, -1, -1, -1)
        for element in range(-2, 62):
            try:
                access_kernel[(1,)](view, None, element - view.storage_offset(), "load")
                reached = True
            except OutOfBounds:
                reached = False
            assert reached == (element in view), (cuts, element)


@triton.jit
def table_kernel(Table, offset):
    pool = tl.load(Table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(pool + offset, 1.0)


def table_of(pools, dtype=torch.int64):
    return torch.tensor([pool.data_ptr() for pool in pools], dtype=dtype, device=pools[0].device)


def test_a_table_reaches_any_live_tensor_within_its_bounds():
    pools = [torch.zeros(8), torch.zeros(8)]
    table_kernel[(2,)](table_of(pools), 7)
    assert [pool[7] for pool in pools] == [1, 1]
    with pytest.raises(OutOfBounds, match="byte offset 32"):
        table_kernel[(2,)](table_of(pools), 8)


@pytest.mark.parametrize("address", [0, 12345678, -1, 2**52 + 64])
def test_a_wild_address_is_stopped(address):
    with pytest.raises(OutOfBounds, match="lies in no tensor"):
        table_kernel[(1,)](torch.tensor([address]), 0)


def test_a_check_limits_writes_to_the_tensors_that_it_names():
    named, unnamed = torch.zeros(8), torch.zeros(8)
    with kernels.reachable({"pool": named}), kernels.recorded_launches() as calls:
        table_kernel[(1,)](table_of([named]), 0)
        with pytest.raises(Undecidable, match="not among the arguments"):
            table_kernel[(1,)](table_of([unnamed]), 0)
    assert (calls[0].written, calls[0].written_elsewhere) == (set(), {"pool"})
    assert named[0] == 1 and not unnamed.any()


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint64])
def test_a_relocated_table_points_into_the_copies(dtype, device):
    pool, sizes = torch.zeros(2, 8, device=device), torch.tensor([3, 2**40], device=device)
    originals = [pool, table_of(list(pool), dtype), sizes, 5]
    copies = [value.clone() for value in originals[:3]] + [5]
    assert kernels.address_tables(originals) == [1]
    relocation = kernels.Relocation(originals, copies).apply()
    table_kernel[(2,)](copies[1], 2)
    assert copies[0].sum() == 2 and not pool.any()
    assert relocation.restored(copies[1]).tolist() == originals[1].tolist()
    assert relocation.restored(copies[2]) is copies[2]
