import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch._higher_order_ops import triton_kernel_wrap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.library import wrap_triton
from triton.runtime import autotuner, driver, jit

from vkpass import kernels
from vkpass.compat import triton_analysis, triton_nodes
from vkpass.compat.core import TRITON_MUTATION
from vkpass.results import Undecidable


@triton.jit
def scale_kernel(Out, X, n, factor=2.0, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Out + i, tl.load(X + i, mask=i < n) * factor, mask=i < n)


CONFIGS = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})]
tuned = triton.autotune(CONFIGS, key=["n"])(scale_kernel)
guessed = triton.heuristics({"BLOCK": lambda a: 32 if a["n"] > 16 else 16})(scale_kernel)
both = triton.autotune(CONFIGS, key=["n"])(
    triton.heuristics({"factor": lambda a: 2.0})(scale_kernel)
)


def doubler(kernel, **options):
    def double(x):
        out, n = torch.empty_like(x), x.numel()
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](out, x, n, **options)
        return out

    return double


def launches(module):
    return [node for node in module.graph.nodes if triton_nodes.is_launch(node.target)]


@pytest.fixture
def interpreter():
    with kernels.cpu_triton():
        yield


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("kernel", [scale_kernel, tuned, guessed, both])
def test_a_raw_launch_becomes_a_node(interpreter, kernel, mode, device):
    x = torch.arange(40.0, device=device)
    module = make_fx(doubler(kernel), tracing_mode=mode)(x)
    module.graph.eliminate_dead_code()
    module.recompile()
    (node,) = launches(module)
    assert node.target is triton_nodes.raw_triton_launch
    assert triton_analysis.written_by(node.kwargs) == ["Out"]
    assert torch.equal(module(x + 1), 2 * x + 2)
    assert [n.target for n in launches(make_fx(module)(x))] == [node.target]


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_launch_without_weights_is_traced(interpreter, mode):
    x = torch.empty(40, device="meta")
    assert len(launches(make_fx(doubler(scale_kernel), tracing_mode=mode)(x))) == 1
    assert doubler(scale_kernel)(x).is_meta


def test_a_wrapped_launch_stays_the_operator(interpreter):
    module = make_fx(doubler(wrap_triton(scale_kernel), BLOCK=16))(torch.ones(4))
    assert [node.target for node in launches(module)] == [TRITON_MUTATION]


def test_a_launch_inside_a_custom_op_is_not_a_node(interpreter):
    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op(
        "launching::double", doubler(scale_kernel), mutates_args=(), schema=schema
    )
    module = make_fx(lambda x: op(x))(torch.ones(4))
    assert not launches(module) and module(torch.ones(4)).tolist() == [2] * 4


def test_dynamo_and_aot_capture_a_launch(interpreter, device):
    def double(x):
        out = torch.empty_like(x)
        scale_kernel[(3,)](out, x, 40)
        return out

    x = torch.arange(40.0, device=device)
    assert torch.equal(torch.compile(double, backend="aot_eager", fullgraph=True)(x), 2 * x)


def launch_of(function, *args):
    with kernels.cpu_triton():
        return launches(make_fx(function, tracing_mode="fake")(*args))[0].kwargs


def test_keys_ignore_side_table_indices_and_not_options():
    def key(**options):
        return triton_nodes.read_launch(launch_of(doubler(scale_kernel, **options), x)).key

    x = torch.ones(4)
    assert key(num_warps=2) == key(num_warps=2)
    assert len({key(), key(num_warps=2), key(num_warps=8)}) == 3


@triton.jit
def varied_kernel(X, HOW: tl.constexpr):
    bf16 = tl.load(X)  # a name is not a type
    if HOW == "cast":
        bf16 = bf16.to(tl.bfloat16)
    if HOW == "address":
        X = (X.to(tl.int64) + 4).to(X.dtype)
    if HOW == "assembly":
        bf16 = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bf16], tl.float32, False, 1)
    tl.store(X, bf16)


def varied(how, dtype=torch.float16):
    return launch_of(lambda x: varied_kernel[(1,)](x, how), torch.ones(4, dtype=dtype))


def test_what_a_kernel_is_known_to_do():
    assert not triton_analysis.rounds_narrowly(varied("plain"))
    assert triton_analysis.rounds_narrowly(varied("cast"))
    assert not triton_analysis.writes_through_pointers(varied("plain"))
    assert triton_analysis.writes_through_pointers(varied("address"))


def test_failed_mutation_analysis_does_not_pass_silently(interpreter):
    with pytest.raises(Undecidable, match="cannot tell what kernel varied_kernel writes"):
        triton_analysis.written_by(varied("assembly", torch.float32))
    functional = torch.func.functionalize(lambda x: varied_kernel[(1,)](x, "assembly"))
    with pytest.raises(Undecidable):
        make_fx(functional, tracing_mode="fake")(torch.ones(4))


def test_tensors_that_a_graph_would_bake_in_are_refused(interpreter):
    with pytest.raises(Undecidable, match="inside a tuple"):
        make_fx(lambda x: varied_kernel[(1,)]((x, x), "plain"))(torch.ones(4))


@triton.jit
def ticket_kernel(Order, Counter):
    tl.store(Order + tl.atomic_add(Counter, 1), tl.program_id(0))


def test_programs_can_be_shuffled(interpreter):
    def order():
        tickets = torch.zeros(16, dtype=torch.int32)
        ticket_kernel[(16,)](tickets, torch.zeros(1, dtype=torch.int32))
        return tickets.tolist()

    with kernels.shuffled_programs(seed=1):
        shuffled = order()
    assert shuffled != sorted(shuffled) == order()


def test_a_grid_that_cuda_refuses_raises(interpreter):
    x = torch.ones(4)
    scale_kernel[1, 65535](x, torch.ones(4), 4)
    with pytest.raises(RuntimeError, match="at most 65535 programs"):
        scale_kernel[1, 65536](x, torch.ones(4), 4)


def test_every_patch_is_undone_after_an_exception():
    def state():
        owners = (jit.JITFunction, autotuner.Autotuner, autotuner.Heuristics, tl.dtype, tl.tensor)
        owners += (tl, triton_kernel_wrap, torch.utils._triton, TRITON_MUTATION, tuned, driver)
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    with kernels.cpu_triton():  # imports whatever is imported on first use
        make_fx(doubler(tuned))(torch.ones(4))
    before, cache = state(), dict(tuned.cache)
    with pytest.raises(TypeError, match="nonsense"), kernels.cpu_triton():
        with kernels.cpu_triton():
            make_fx(doubler(tuned))(torch.ones(4))
        doubler(tuned, nonsense=1)(torch.ones(4))
    assert state() == before and tuned.cache == cache


def test_the_stock_interpreter_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernel = triton.jit(scale_kernel.fn)
    with kernels.cpu_triton(), pytest.raises(Undecidable, match="unset TRITON_INTERPRET"):
        doubler(kernel)(torch.ones(4))


def test_without_triton_the_rest_still_works():
    script = """
import sys
sys.modules["triton"] = None
import torch, vkpass
assert vkpass.check_memory(torch.relu, (torch.ones(3),)).ok
assert vkpass.check_triton(torch.relu, (torch.ones(3),)).verdict == "unknown"
"""
    subprocess.run([sys.executable, "-c", script], check=True)
