"""The speed of `cpu_triton()` against `TRITON_INTERPRET=1`, and its memory as the grid grows.

Each time is the least CPU time of several launches, so it leaves out making the IR.

    python tools/bench_kernels.py
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from functools import partial

import torch
import triton
import triton.language as tl

import vkpass

TARGET = 20
ROUNDS = 3


def norm(Out, X, W, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row, mask = tl.program_id(0) * width, columns < width
    x = tl.load(X + row + columns, mask=mask, other=0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / width + eps) * tl.load(W + columns, mask=mask, other=0)
    tl.store(Out + row + columns, y, mask=mask)


def matmul(C, A, B, M, N, K: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, STEP)
    a, b = A + rows * K + inner[None, :], B + inner[:, None] * N + columns
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(0, K, STEP):
        total += tl.dot(tl.load(a, mask=rows < M, other=0), tl.load(b, mask=columns < N, other=0))
        a += STEP
        b += STEP * N
    tl.store(C + rows * N + columns, total, mask=(rows < M) & (columns < N))


def attention(Out, Q, K, V, tokens, scale, HEAD: tl.constexpr, TILE: tl.constexpr):
    head = tl.program_id(1) * tokens * HEAD + tl.arange(0, HEAD)[None, :]
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    q = tl.load(Q + head + rows * HEAD, mask=rows < tokens, other=0)
    peak, total = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    result, start = tl.zeros((TILE, HEAD), tl.float32), 0
    # A `while`, as the stock interpreter cannot end a `range` at a runtime value under NumPy 2.4.
    while start < (tl.program_id(0) + 1) * TILE:
        keys = start + tl.arange(0, TILE)
        k = tl.load(K + head + keys[:, None] * HEAD, mask=keys[:, None] < tokens, other=0)
        v = tl.load(V + head + keys[:, None] * HEAD, mask=keys[:, None] < tokens, other=0)
        scores = tl.where(keys[None, :] <= rows, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        result = result * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        start += TILE
    tl.store(Out + head + rows * HEAD, result / total[:, None], mask=rows < tokens)


def norm_launch(dtype, rows=512, width=768):
    x, weight = torch.randn(rows, width).to(dtype), torch.randn(width).to(dtype)
    return norm, (rows,), (torch.empty_like(x), x, weight, width, 1e-6, 1024)


def matmul_launch(dtype, m=500, n=512, k=256):
    a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    return matmul, (triton.cdiv(m, 64), n // 64), (a.new_empty(m, n), a, b, m, n, k, 64, 32)


def attention_launch(dtype, heads=8, tokens=500):
    q, k, v = torch.randn(3, heads, tokens, 64).to(dtype)
    grid = (triton.cdiv(tokens, 64), heads)
    return attention, grid, (torch.empty_like(q), q, k, v, tokens, 0.125, 64, 64)


def timed_launches(rounds):
    """The time and the result of each kernel, by its name and dtype."""
    torch.manual_seed(0)
    results = {}
    for build in (norm_launch, matmul_launch, attention_launch):
        for dtype in (torch.float32, torch.float16):
            function, grid, args = build(dtype)
            launch = partial(triton.jit(function)[grid], *args)
            times = timeit.repeat(launch, timer=time.process_time, repeat=rounds, number=1)
            results[f"{function.__name__}, {dtype}"] = min(times), args[0]
    return results


def with_the_stock_interpreter():
    """Triton reads the variable when it is imported, so this needs a new process."""
    with tempfile.NamedTemporaryFile() as file:
        environment = {**os.environ, "TRITON_INTERPRET": "1"}
        subprocess.run([sys.executable, __file__, file.name], env=environment, check=True)
        return torch.load(file.name)


def peak_memory(rows):
    function, grid, args = norm_launch(torch.float32, rows)
    kernel = triton.jit(function)
    with vkpass.cpu_triton():
        kernel[(1,)](*args)
        tracemalloc.start()
        kernel[grid](*args)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak / 2**20


def main():
    stock, ratios = with_the_stock_interpreter(), []
    with vkpass.cpu_triton():
        ours = timed_launches(3 * ROUNDS)
    for name, (seconds, actual) in ours.items():
        slow, expected = stock[name]
        torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)
        ratios.append(slow / seconds)
        print(f"{name:25} {slow * 1e3:6.0f} ms and {seconds * 1e3:5.1f} ms: {ratios[-1]:.0f} times")
    for rows in (256, 32768):
        print(f"norm of {rows} rows: {peak_memory(rows):.1f} MiB beyond its tensors")
    return min(ratios) < TARGET


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(torch.save(timed_launches(ROUNDS), sys.argv[1]) if sys.argv[1:] else main())
