"""The interpreter computes what a GPU computes. On a GPU, the same tests check that claim."""

import inspect

import pytest
import torch
import triton
import triton.language as tl
from triton.language import load as bare_load
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import vkpass
from vkpass.results import Undecidable

N = 64
HALVES = [torch.float16, torch.bfloat16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def _interpreter():
    with vkpass.cpu_triton():
        yield


def normal(*shape, dtype=torch.float32, device="cpu", seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype).to(device)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def apply_kernel(Out, X, Y, F: tl.constexpr, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(Out + i, F(tl.load(X + i), tl.load(Y + i)))


def apply(function, x, y=None, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    apply_kernel[(1,)](out, x, x if y is None else y, function, len(x))
    return out


@triton.jit
def first(x, y):
    return x


@triton.jit
def add(x, y):
    return x + y


@triton.jit
def multiply(x, y):
    return x * y


@triton.jit
def smaller(x, y):
    return tl.where(x < y, x, y)


@triton.jit
def halve_and_negate(x, y):
    return -tl.abs(x * 0.5)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (add, torch.add),
        (multiply, torch.mul),
        (smaller, torch.minimum),
        (halve_and_negate, lambda x, y: -(x * 0.5).abs()),
    ],
)
def test_half_precision_arithmetic_is_exact(function, reference, dtype, device):
    x, y = (normal(N, dtype=dtype, device=device, seed=seed) for seed in (0, 1))
    assert_same(apply(function, x, y), reference(x, y))


@pytest.mark.parametrize("dtype", HALVES + FP8)
def test_casts_round_to_nearest_even(dtype, device):
    x = normal(1024, device=device) * torch.logspace(-4, 2, 1024, device=device)
    x[:3] = torch.tensor([1.97, float("nan"), 1.0 + 2**-8])
    assert_same(apply(first, x, dtype=dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_saturates(dtype, device):
    x, largest = torch.tensor([1e6, -1e6] * 8, device=device), torch.finfo(dtype).max
    assert_same(apply(first, x, dtype=dtype), x.clamp(-largest, largest))


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_value_widens_exactly(dtype, device):
    x = torch.arange(256, device=device).to(torch.uint8).view(dtype)
    assert_same(apply(first, x, dtype=torch.float32), x.float())


@triton.jit
def truncate(x, y):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


def test_rounding_toward_zero(device):
    x = normal(N, device=device)
    assert_same(apply(truncate, x), (x.view(torch.int32) & -65536).view(torch.float32))


def test_integers_convert_both_ways(device):
    whole = torch.arange(-N // 2, N // 2, device=device, dtype=torch.int32) * 37
    assert_same(apply(first, whole, dtype=torch.bfloat16), whole.bfloat16())
    x = normal(N, dtype=torch.bfloat16, device=device) * 50
    assert_same(apply(first, x, dtype=torch.int32), x.int())


@triton.jit
def maximum(x, y):
    return tl.maximum(x, y)


def test_a_maximum_passes_over_nan(device):
    x, y = torch.full((N,), torch.nan, device=device), normal(N, device=device)
    assert_same(apply(maximum, x, y), y)


@triton.jit
def sum_and_max(x, y):
    return x.sum() + tl.max(x) + tl.zeros_like(x)


@triton.jit
def running_sum(x, y):
    return tl.cumsum(x, 0) + tl.cumsum(y, 0, reverse=True)


@triton.jit
def sorted_plus_argmax(x, y):
    return tl.sort(x) + tl.argmax(x, 0)


@triton.jit
def branching_max(a, b):
    if a > b:
        return a
    return b


@triton.jit
def custom_reduction(x, y):
    return tl.reduce(x, 0, branching_max) + tl.associative_scan(y, 0, add)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (sum_and_max, lambda x: (x.sum() + x.max()).expand(16)),
        (running_sum, lambda x: x.cumsum(0) + x.flip(0).cumsum(0).flip(0)),
        (sorted_plus_argmax, lambda x: x.sort().values + x.argmax()),
        (custom_reduction, lambda x: x.max() + x.cumsum(0)),
    ],
)
def test_reductions_and_scans(function, reference, dtype, device):
    x = (normal(16, device=device) * 3).round().to(dtype)  # sums of these are exact in any order
    assert_same(apply(function, x), reference(x.float()))


@triton.jit
def dot_kernel(Out, A, B, N: tl.constexpr):
    grid = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    product = tl.dot(tl.load(A + grid), tl.load(B + grid).T)
    tl.store(Out + grid, product + tl.sum(product, 1, keep_dims=True))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float8_e4m3fn, torch.int8])
def test_dot_and_row_sums(dtype, device):
    a, b = ((normal(32, 32, device=device, seed=s) * 2).round().to(dtype) for s in (0, 1))
    out = torch.empty(32, 32, device=device)
    dot_kernel[(1,)](out, a, b, 32)
    product = a.double() @ b.double().T
    assert_same(out, product + product.sum(1, keepdim=True))


@triton.jit
def block_pointer_kernel(Out, A, rows, N: tl.constexpr):
    a = tl.make_block_ptr(A, (rows, N), (N, 1), (0, 0), (N, N), (1, 0))
    out = tl.make_block_ptr(Out, (N, N), (1, N), (0, 0), (N, N), (0, 1))
    tl.store(out, tl.load(a, boundary_check=(0, 1), padding_option="zero"))


@pytest.mark.skipif(
    "have been removed" in inspect.getsource(tl.make_block_ptr),
    reason="this Triton has no block pointers",
)
@pytest.mark.parametrize("dtype", [*HALVES, torch.int8])
def test_block_pointers_pad_and_follow_strides(dtype, device):
    a = (normal(32, 32, device=device) * 2).round().to(dtype)
    out = torch.empty_like(a)
    block_pointer_kernel[(1,)](out, a, 20, 32)
    assert_same(out.float().T, torch.nn.functional.pad(a.float()[:20], (0, 0, 0, 12)))


@triton.jit
def from_libdevice(x, y):
    return libdevice.tanh(x) + libdevice.pow(tl.abs(x), y) + libdevice.erf(x) + libdevice.rint(y)


def test_libdevice(device):
    x, y = (normal(N, device=device, seed=seed) for seed in (0, 1))
    expected = x.tanh() + x.abs() ** y + x.erf() + y.round()
    torch.testing.assert_close(apply(from_libdevice, x, y), expected, rtol=1e-5, atol=1e-5)


@triton.jit
def typing_kernel(Out, X, scale, count, N: tl.constexpr):
    i = tl.arange(0, N)
    x = bare_load(X + i) * scale  # a float argument is a float32, and so widens x
    for step in range(count):
        x += ((step - 3) // 2).to(tl.float32)  # a loop variable is an int32, and divides toward 0
    tl.store(Out + i, x, mask=i > 3 and not i > 9)


@pytest.mark.filterwarnings("ignore:Logical operators")
def test_types_follow_the_compiler_and_not_python(device):
    x, out = normal(16, dtype=torch.float16, device=device), torch.zeros(16, device=device)
    typing_kernel[(1,)](out, x, 1000.1, 2, 16)
    expected = torch.zeros_like(out)
    expected[4:10] = (x.float() * 1000.1 - 2)[4:10]
    torch.testing.assert_close(out, expected)


@triton.jit
def atomics_kernel(Sums, Largest, Lock, X, N: tl.constexpr):
    i = tl.arange(0, N)
    x = tl.load(X + tl.program_id(0) * N + i)
    tl.atomic_add(Sums + i % 4, x)
    tl.atomic_max(Largest + i % 4, x.to(tl.float32))
    tl.atomic_cas(Lock, 0, 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_atomics(dtype, device):
    x = (normal(3, 16, device=device) * 3).round().to(dtype)
    sums, largest = x.new_zeros(4), torch.full((4,), -99.0, device=device)
    lock = torch.zeros(1, dtype=torch.int32, device=device)
    atomics_kernel[(3,)](sums, largest, lock, x, 16)
    assert_same(sums, x.view(-1, 4).sum(0))
    assert_same(largest, x.view(-1, 4).amax(0))
    assert lock.item() == 7


@triton.jit
def random_words(x, y):
    return tl.randint(0, x)


def test_philox_gives_the_published_first_word(device):
    words = apply(random_words, torch.zeros(16, dtype=torch.int32, device=device))
    assert words[0].item() == 0x6627E8D5


@triton.jit
def hinted(x, y):
    i = tl.max_contiguous(tl.multiple_of(tl.arange(0, 16), 16), 16)
    tl.assume(tl.sum(x) > 0)
    for step in tl.range(2, 0, -1, num_stages=2):
        weight: tl.constexpr = 4
        x += step * weight
    return tl.gather(x, 15 - i, 0)


def test_hints_and_loops(device):
    x = torch.arange(16.0, device=device)
    assert_same(apply(hinted, x), x.flip(0) + 12)


def test_a_false_assumption_is_the_kernels_error():
    with pytest.raises(RuntimeError, match=r"tl\.assume is false"):
        apply(hinted, -torch.ones(16))


def test_an_error_of_the_interpreter_is_not_blamed_on_the_kernel(monkeypatch):
    monkeypatch.setattr("vkpass.kernels.accesses.load", None)
    with pytest.raises(Undecidable, match="compiles, but the interpreter raised"):
        apply(add, normal(N))


@triton.jit
def descriptor_kernel(source, target):
    target.store([0, 0], source.load([0, 0]) * 2)


def test_tensor_descriptors():
    x, out = normal(3, 8), torch.empty(3, 8)
    descriptor_kernel[(1,)](*(TensorDescriptor.from_tensor(t, [4, 8]) for t in (x, out)))
    assert_same(out, 2 * x)


@triton.jit
def pairs_kernel(pointers, sizes):
    i = tl.arange(0, 16)
    tl.store(pointers[0] + i, tl.load(pointers[1] + i, mask=i < sizes[0]), mask=i < sizes[0])


def test_tuple_arguments(device):
    x, out = normal(5, device=device), torch.empty(5, device=device)
    pairs_kernel[(1,)]((out, x), (5, 1))
    assert_same(out, x)


def test_a_kernel_in_a_closure_leaves_its_module_alone(device):
    factor, names = tl.constexpr(3), set(globals())

    @triton.jit
    def triple(x, y):
        return x * factor

    x = normal(N, device=device)
    assert_same(apply(triple, x), x * 3)
    assert set(globals()) == names


@triton.jit
def assembly(x, y):
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def bessel(x, y):
    return libdevice.j0(x)


@pytest.mark.parametrize(("function", "reason"), [(assembly, "assembly"), (bessel, "__nv_j0f")])
def test_what_cannot_be_interpreted_is_undecidable(function, reason):
    with pytest.raises(Undecidable, match=rf"{reason}.*test_arithmetic.py:\d+: return"):
        apply(function, normal(N))


@triton.jit
def waiting_kernel(Flag):
    while tl.load(Flag, volatile=True) == 0:
        pass


def test_waiting_for_another_program_does_not_hang(monkeypatch):
    monkeypatch.setattr("vkpass.kernels.control.MOST_WHILE_ITERATIONS", 50)
    with pytest.raises(Undecidable, match="wait for another program"):
        waiting_kernel[(2,)](torch.zeros(1))
