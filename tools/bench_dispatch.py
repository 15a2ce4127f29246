"""The steady-state overhead of `checked_dispatch`, in plain Python calls.

The overhead is the time of a guarded call, less that of calling its predicate and function by hand.

    python tools/bench_dispatch.py
"""

import time
import timeit

import torch

import vkpass

CALLS = 100_000
ROUNDS = 15


def plain(x, weight):
    return x


def same_parameters(x, weight):
    return x.dtype is torch.bfloat16 and x.shape[0] >= 8


def variadic(x, *args, **kwargs):
    return x.dtype is torch.bfloat16 and x.shape[0] >= 8


def seconds_per_call(statements, names):
    timers = [timeit.Timer(s, timer=time.process_time, globals=names) for s in statements]
    # Taking turns spreads any slow spell of the machine over all the statements.
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    return [min(times) / CALLS for times in zip(*rounds, strict=True)]


def print_overhead(predicate, arguments):
    x = torch.zeros(16, 8, dtype=torch.bfloat16)
    guard = vkpass.checked_dispatch(plain, plain, eligible=predicate)
    guard(x, x)
    assert guard.state == "fast"
    names = {"plain": plain, "predicate": predicate, "guard": guard, "x": x}
    calls = [f"{function}{arguments}" for function in ("plain", "predicate", "guard")]
    call, tested, guarded = seconds_per_call(calls, names)
    added = (guarded - tested - call) / call
    print(
        f"{predicate.__name__:16}{arguments:15}overhead {added:4.1f} plain calls of "
        f"{call * 1e9:.0f} ns; the predicate itself takes {tested / call:.1f}"
    )


if __name__ == "__main__":
    for predicate in (same_parameters, variadic):
        for arguments in ("(x, x)", "(x, weight=x)"):
            print_overhead(predicate, arguments)
