import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import vkpass
from vkpass.guards.dispatcher import FallbackWarning
from vkpass.models import state_migration

pytestmark = pytest.mark.filterwarnings("error::vkpass.guards.dispatcher.FallbackWarning")


def double(x):
    return x * 2


def test_the_first_eligible_call_is_checked_and_later_ones_use_the_fast_function(device):
    stock, fast = Mock(side_effect=double), Mock(side_effect=lambda x: x + x)
    guard = vkpass.checked_dispatch(
        stock, fast, eligible=lambda x: len(x) >= 4 and x.dtype == torch.float32
    )
    x = torch.arange(4.0, device=device)
    for given, state, calls in [
        (x[:3], "unchecked", (1, 0)),
        (x.half(), "unchecked", (2, 0)),
        (x, "fast", (3, 1)),
        (x, "fast", (3, 2)),
        (x[:3], "fast", (4, 2)),
    ]:
        assert torch.equal(guard(x=given), given * 2)
        assert (guard.state, (stock.call_count, fast.call_count)) == (state, calls)


def add_one(x):
    return x.add_(1)


def write_past_the_rows(x):
    x.as_strided((1,), (1,), 3).fill_(9)
    return x.add_(1)


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (lambda x: x.add_(2), r"args\[0\] differs"),
        (lambda x: x + 1, "share memory differently"),
        (lambda x: (x.add_(1), None), "only one of them has result"),
        (lambda x: x.add_(1).view(torch.int32), r"result is int32\[2, 3\]"),
        (write_past_the_rows, r"memory around args\[0\]"),
        (lambda x: x.add_(1)[7], "raised IndexError"),
    ],
)
def test_a_mismatch_warns_once_and_falls_back_for_good(fast, reason, device):
    fast = Mock(side_effect=fast)
    guard = vkpass.checked_dispatch(add_one, fast)
    buffer = torch.zeros(2, 4, device=device)
    with pytest.warns(FallbackWarning, match=reason) as caught:
        guard(buffer[:, :3])
    guard(buffer[:, :3])
    assert caught[0].filename == __file__
    assert (guard.state, fast.call_count) == ("stock", 1)
    assert buffer.tolist() == [[2, 2, 2, 0]] * 2


@dataclass
class Cache:
    keys: torch.Tensor
    length: int = 0
    history: list = field(default_factory=list)
    counts: np.ndarray = field(default_factory=lambda: np.zeros(2))
    lock: object = field(default_factory=threading.Lock)


def append(cache, view, step=1):
    cache.keys[cache.length] += 1
    cache.length += step
    cache.history.append(view.sum())
    cache.counts += 1


def test_mutations_of_any_argument_happen_once_and_are_compared():
    cache = Cache(torch.zeros(3))
    guard = vkpass.checked_dispatch(append, append)
    guard(cache, cache.keys[:2])
    assert (cache.keys.tolist(), cache.length, cache.history) == ([1, 0, 0], 1, [1])
    assert (cache.counts.tolist(), guard.state) == ([1, 1], "fast")
    with pytest.warns(FallbackWarning, match=r"args\[0\].length differs"):
        vkpass.checked_dispatch(append, lambda *args: append(*args, step=2))(cache, cache.keys)


def test_a_tolerance_is_opt_in_and_all_nans_are_equal():
    x = torch.tensor([1.0, torch.nan])
    with pytest.warns(FallbackWarning):
        vkpass.checked_dispatch(double, lambda x: x * 2.0001)(x)
    close = vkpass.checked_dispatch(double, lambda x: x * 2.0001, rtol=1e-3)
    other_nan = vkpass.checked_dispatch(double, lambda x: torch.tensor([2.0, -torch.nan]))
    close(x), other_nan(x)
    assert close.state == other_nan.state == "fast"


def test_the_check_leaves_the_random_stream_as_the_stock_function_does(device):
    x = torch.ones(8, device=device)
    guard = vkpass.checked_dispatch(torch.rand_like, torch.rand_like)
    draws = []
    for function in (torch.rand_like, guard):
        torch.manual_seed(0)
        draws.append([function(x).tolist() for _ in range(2)])
    assert draws[0] == draws[1] and guard.state == "fast"


def test_gradients_flow_through_the_check_and_their_loss_is_a_mismatch():
    x = torch.ones(2, requires_grad=True)
    guard = vkpass.checked_dispatch(add_one, add_one)
    guard(x * 3).sum().backward()
    assert (x.grad.tolist(), guard.state) == ([3, 3], "fast")
    with pytest.warns(FallbackWarning, match="with a gradient"):
        vkpass.checked_dispatch(double, lambda x: x.detach() * 2)(x)


def test_a_call_that_raises_or_has_no_values_checks_nothing():
    guard = vkpass.checked_dispatch(double, lambda x: x * 3)
    with pytest.raises(TypeError):
        guard(None)
    guard(torch.ones(2, device="meta"))
    assert guard.state == "unchecked"


def test_pools_behind_address_tables_are_copied_and_compared(device):
    args = state_migration.inputs(2, 1, device=device)
    guard = vkpass.checked_dispatch(state_migration.reference, state_migration.migrate)
    with vkpass.cpu_triton():
        guard(*args)
    assert guard.state == "fast"
    with pytest.warns(FallbackWarning, match=r"args\[0\].conv\[0\] differs"):
        idle = vkpass.checked_dispatch(state_migration.reference, lambda *args: None)
        idle(*state_migration.inputs(2, 1, device=device))


def test_a_pool_that_is_not_an_argument_is_never_written_twice():
    pool, fast = torch.zeros(4), Mock()
    with pytest.warns(FallbackWarning, match="not among the arguments"):
        vkpass.checked_dispatch(lambda table: None, fast)(torch.tensor([pool.data_ptr()]))
    fast.assert_not_called()


@pytest.mark.parametrize(("step", "state"), [(1, "fast"), (5, "stock")])
def test_threads_that_share_a_buffer_get_one_check_and_right_results(step, state):
    buffer = torch.zeros(8)
    checking, others_done = threading.Event(), threading.Event()

    def stock(buffer, slot):
        if slot == 0 and not checking.is_set():
            checking.set()
            assert others_done.wait(30)
        buffer[slot] += 1

    def fast(buffer, slot):
        tried.append(slot)
        buffer[slot] += step

    tried = []
    guard = vkpass.checked_dispatch(stock, fast)
    with ThreadPoolExecutor(8) as threads, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        first = threads.submit(guard, buffer, 0)
        assert checking.wait(30)
        list(threads.map(guard, [buffer] * 7, range(1, 8)))
        others_done.set()
        first.result()
    assert (buffer.tolist(), tried, guard.state) == ([1] * 8, [0], state)
    assert len(caught) == (state == "stock")


def scaled(x, /, scale=2, *, shift=0):
    return x * scale + shift


@pytest.mark.parametrize(
    "eligible", [lambda x, /, scale, *, shift: len(x) > 1, lambda x, *_, **__: len(x) > 1]
)
def test_defaults_and_keywords_are_passed_on(eligible):
    guard = vkpass.checked_dispatch(scaled, scaled, eligible=eligible)
    assert guard(torch.ones(1), shift=1).tolist() == [3] and guard.state == "unchecked"
    x = torch.ones(2)
    calls = [guard(x), guard(x, 3), guard(x, scale=4), guard(x, shift=5, scale=1)]
    assert [int(result[0]) for result in calls] == [2, 3, 4, 6] and guard.state == "fast"


def test_an_omitted_argument_has_the_default_of_the_stock_function():
    guard = vkpass.checked_dispatch(scaled, lambda x, /, scale=7, *, shift=1: x * scale + shift)
    guard(torch.ones(1), 3, shift=5)
    assert guard.state == "fast" and guard(torch.ones(1)) == 2


def test_compiled_code_takes_the_stock_function_until_the_check_has_run():
    guard = vkpass.checked_dispatch(double, lambda x: x + x)
    graphs = []
    compiled = torch.compile(
        lambda x: guard(x), backend=lambda gm, _: graphs.append(gm.code) or gm, fullgraph=True
    )
    for function in (compiled, guard, compiled):
        assert function(torch.ones(1)) == 2
    assert ["* 2" in code for code in graphs] == [True, False]


def test_it_binds_as_a_method():
    class Layer(torch.nn.Linear):
        forward = vkpass.checked_dispatch(torch.nn.Linear.forward, torch.nn.Linear.forward)

    assert Layer(2, 3)(torch.ones(2)).shape == (3,)
    assert Layer.forward.state == "fast"


@pytest.mark.parametrize("options", [{"fast": None}, {"eligible": False}, {"rtol": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(vkpass.UsageError, match=next(iter(options))):
        vkpass.checked_dispatch(**{"stock": double, "fast": double, **options})


@pytest.mark.parametrize(("factor", "state"), [(2, "fast"), (3, "stock")])
@pytest.mark.parametrize("multiply", [torch.mul, torch.Tensor.mul_])
def test_an_empty_batch_is_no_check(multiply, factor, state):
    dispatch = vkpass.checked_dispatch(
        lambda x, w, unused: multiply(x, w * 2), lambda x, w, unused: multiply(x, w * factor)
    )
    dispatch(torch.ones(0, 4), torch.ones(4), torch.ones(0))
    assert dispatch.state == "unchecked"
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("always")
        dispatch(torch.ones(2, 4), torch.ones(4), torch.ones(0))
    assert dispatch.state == state


def test_a_generator_cannot_be_checked():
    dispatch = vkpass.checked_dispatch(lambda x: (t + 1 for t in x), lambda x: (t + 2 for t in x))
    with pytest.warns(RuntimeWarning, match="result is an iterator"):
        assert list(dispatch(torch.ones(2))) == [2, 2]
