"""Every pass keeps the behaviour of seeded programs of views, writes, copies and wrappers."""

import random

import pytest
import torch

from tests.passes import programs as p
from vkpass.passes.cleanup import Cleanup
from vkpass.passes.defunctionalize import Defunctionalize
from vkpass.passes.eliminate_noops import EliminateNoops
from vkpass.passes.functionalize import Functionalize


def scattered_back(x, y, wrap):
    return [x.slice_scatter(wrap(p.bump, x=x[..., :2])[1], -1, 0, 2)]


def scattered_pair(x, y, wrap):
    _, a, b = wrap(p.bump_both, a=x[:1], b=x[1:3])
    half = x.slice_scatter(a, 0, 0, 1)
    return [a, half, half.slice_scatter(b, 0, 1, 3)]


def copied_back(x, y, wrap):
    new = wrap(p.bump, x=x)[1]
    x.copy_(new)
    return [new]


STEPS = [
    lambda x, y, wrap: [x.t()],
    lambda x, y, wrap: [x[:]],
    lambda x, y, wrap: [x[1:]],
    lambda x, y, wrap: [x[..., :3]],
    lambda x, y, wrap: [x[..., ::2]],
    lambda x, y, wrap: [x[0]],
    lambda x, y, wrap: [x.reshape(-1)],
    lambda x, y, wrap: [x.reshape(2, -1)],
    lambda x, y, wrap: [x.unsqueeze(0).permute(2, 0, 1)],
    lambda x, y, wrap: [x.diagonal()],
    lambda x, y, wrap: [x[:1].expand(x.shape)],
    lambda x, y, wrap: [x.as_strided((2, 2), (3, 1), 1)],
    lambda x, y, wrap: x.split(2, -1),
    lambda x, y, wrap: x.split([1, x.shape[0] - 1]),
    lambda x, y, wrap: x.unbind(0)[:2],
    lambda x, y, wrap: [x.clone()],
    lambda x, y, wrap: [x.clone()],
    lambda x, y, wrap: [x.to(torch.float64)],
    lambda x, y, wrap: [x * 2],
    lambda x, y, wrap: [torch.empty_like(x).copy_(y)],
    lambda x, y, wrap: [x + y],
    lambda x, y, wrap: [torch.rand(x.shape)],
    lambda x, y, wrap: [x.slice_scatter(y)],
    lambda x, y, wrap: [x.slice_scatter(y, -1, 0, 2)],
    lambda x, y, wrap: [x.add_(y)],
    lambda x, y, wrap: [x.mul_(2)],
    lambda x, y, wrap: [x.copy_(y)],
    lambda x, y, wrap: [x.zero_()],
    lambda x, y, wrap: [x.normal_()],
    lambda x, y, wrap: [x.clone().t_()],
    lambda x, y, wrap: [torch.add(x, 1, out=y)] if x.shape == y.shape else [],
    lambda x, y, wrap: p.bump(x),
    lambda x, y, wrap: p.bump(x),
    lambda x, y, wrap: p.add_total(x, y),
    lambda x, y, wrap: p.bump_both(x, y),
    lambda x, y, wrap: p.bump_both(x[..., :1], x[..., 1:]),
    lambda x, y, wrap: p.bump_and_report(x),
    lambda x, y, wrap: p.bump_all([x, y], by=2.0),
    lambda x, y, wrap: wrap(p.bump, x=x)[1:],
    lambda x, y, wrap: wrap(p.add_total, result=x, x=y)[1:],
    lambda x, y, wrap: wrap(p.bump_both, a=x, b=y)[1:],
    lambda x, y, wrap: wrap(p.bump_and_report, x=x),
    scattered_back,
    scattered_pair,
    copied_back,
]

LAYOUTS = [
    lambda: (p.grid(), p.grid(start=30)),
    lambda: (p.grid(), p.grid(start=30)),
    lambda: (p.grid(6, 4).t(), p.grid(5, 8)[1:, 2:]),
    lambda: (p.grid(), p.grid(1, 6).expand(4, 6)),
    lambda: p.grid(8, 6).chunk(2),
]


def random_program(seed):
    rng = random.Random(seed)
    args, wrap, chosen = rng.choice(LAYOUTS)(), rng.choice([p.v1, p.v2]), []

    def values(x, y):
        pool = [x, y, x + 1]
        for step, i, j in chosen:
            pool += step(pool[i], pool[j], wrap) or []
        return pool

    def pick(count):
        return rng.randrange(count) if rng.random() < 0.5 else count - rng.randint(1, 3)

    count = 3
    for _ in range(rng.randint(2, 10)):
        chosen.append((rng.choice(STEPS), pick(count), pick(count)))
        try:
            count = len(values(*p.copies(args)))
        except (RuntimeError, IndexError):
            chosen.pop()
    returned = [(pick(count), rng.random() < 0.5) for _ in range(rng.randint(1, 3))]

    def program(x, y):
        pool = values(x, y)
        return [pool[i] * 3 if is_read else pool[i] for i, is_read in returned]

    return program, args


def check(seed, mode="fake"):
    """True if some pass changed the program."""
    with torch.random.fork_rng(devices=[]):
        program, args = random_program(seed)
    try:
        gm = p.trace(program, *args, mode=mode)
    except RuntimeError:
        return False
    before = gm.code
    passes = [Functionalize(1 + seed % 2), EliminateNoops(), Cleanup(), Defunctionalize()]
    if seed % 3 == 0:
        random.Random(seed).shuffle(passes)
    return p.apply(gm, args, *passes, EliminateNoops()).code != before


@pytest.mark.parametrize(("mode", "count"), [("fake", 200), ("symbolic", 20)])
def test_passes_keep_behaviour(mode, count):
    assert sum(check(seed, mode) for seed in range(count)) > 0.8 * count
