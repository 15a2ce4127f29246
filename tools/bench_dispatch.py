"""The steady-state overhead of `checked_dispatch`, in plain Python calls. The budget is 10.

The overhead is the time of a guarded call, less that of calling its predicate and function by hand.

    python tools/bench_dispatch.py
"""

import sys
import time
import timeit

import torch

import vkpass

BUDGET = 10
CALLS = 100_000
ROUNDS = 15


def plain(x, weight):
    return x


def eligible(x, weight):
    return x.dtype is torch.bfloat16 and x.shape[0] >= 8


def seconds_per_call(statements, names):
    timers = [timeit.Timer(s, timer=time.process_time, globals=names) for s in statements]
    # Taking turns spreads any slow spell of the machine over all the statements.
    rounds = [[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)]
    return [min(times) / CALLS for times in zip(*rounds, strict=True)]


def main():
    x = torch.zeros(16, 8, dtype=torch.bfloat16)
    guard = vkpass.checked_dispatch(plain, plain, eligible=eligible)
    guard(x, x)
    assert guard.state == "fast"
    names = {"plain": plain, "eligible": eligible, "guard": guard, "x": x}

    overheads = []
    for arguments in ("(x, x)", "(x, weight=x)"):
        calls = [f"{function}{arguments}" for function in ("plain", "eligible", "guard")]
        call, predicate, guarded = seconds_per_call(calls, names)
        overheads.append((guarded - predicate - call) / call)
        print(
            f"{arguments:14} overhead {overheads[-1]:.1f} plain calls of {call * 1e9:.0f} ns; "
            f"the predicate on rows and dtype takes {predicate / call:.1f} more"
        )
    return int(max(overheads) > BUDGET)


if __name__ == "__main__":
    sys.exit(main())
