"""Mutants of true laws, filled with random expressions. Each proof is checked by real runs."""

import ast
import random
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.reals.laws import LAWS, NEAR_MISSES
from tests.reals.proving import function, inputs, prove

_FUNCTIONS = (
    ("exp", "sigmoid", "tanh", "relu", "abs", "sqrt", "rsqrt", "log", "neg", "erf", "floor"),
    ("sum", "mean", "amax", "amin", "logsumexp"),
    ("softmax", "log_softmax", "cumsum"),
    ("maximum", "minimum", "add", "mul"),
    ("tril", "triu"),
    ("x", "y", "z"),
)
_OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.MatMult
_RELATIONS = ast.Gt, ast.GtE, ast.Lt, ast.LtE, ast.Eq, ast.NotEq
_NUMBERS = 0, 1, -1, 2, 3, 0.5, -2, 1e-3
_FORMS = (
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} / {b}", "{a} @ {b}", "{a} * {n}", "{a} + {n}"),
    *("{f}({a})", "{f}({a})", "{a}.T", "{a} * {a}", "maximum({a}, {b})", "softmax({a}, 0)"),
    *("where(m, {a}, {b})", "where({a} > {n}, {a}, {b})", "where(m, {a}, -inf)", "tril({a})"),
    *("{a} - amax({b}, 0)", "{a} * (i + i)", "{a} * {b} / {b}", "{a} + {b} - {b}"),
)
_PAIRS = [*LAWS, *(pair for pair in NEAR_MISSES.values() if "_like(x)" not in pair[0])]
_SAMPLES = [inputs(seed, ties=seed % 2 == 1) for seed in range(6)]


def _around(rng, a, b):
    choices = {"f": rng.choice(_FUNCTIONS[0]), "n": rng.choice(_NUMBERS)}
    return rng.choice(_FORMS).format(a=f"({a})", b=f"({b})", **choices)


def _expression(rng, depth):
    if depth == 0:
        return rng.choice("xyz")
    return _around(rng, _expression(rng, rng.randrange(depth)), _expression(rng, depth - 1))


def _replaced(text, replace):
    """Put `replace(node)` in place of each node, from the leaves up."""

    class Replacing(ast.NodeTransformer):
        def visit(self, node):
            node = self.generic_visit(node)
            new = replace(node)
            return ast.parse(new, mode="eval").body if new else node

    return ast.unparse(Replacing().visit(ast.parse(text, mode="eval")))


def _change(rng, node):
    if isinstance(node, ast.Name):
        return rng.choice(next((row for row in _FUNCTIONS if node.id in row), [None]))
    if isinstance(node, ast.Constant):
        return repr(rng.choice(_NUMBERS))
    if isinstance(node, ast.Compare):
        node.ops = [rng.choice(_RELATIONS)()]
    elif isinstance(node, ast.BinOp) and rng.random() < 0.3:
        node.op = rng.choice(_OPERATORS)()
    elif isinstance(node, ast.BinOp) and rng.random() < 0.5:
        node.left, node.right = node.right, node.left
    elif isinstance(node, ast.BinOp | ast.Call):
        parts = node.args if isinstance(node, ast.Call) else [node.left]
        wrapped = _around(rng, ast.unparse(node), rng.choice("xyz"))
        return rng.choice([wrapped, *map(ast.unparse, parts[:1])])
    return None


def mutant(rng):
    """A law with random operands and context, and a change to one side or the same one to both."""
    pair, both = rng.sample(rng.choice(_PAIRS), 2), rng.random() < 0.4
    if both:
        leaves = (n for n in ast.walk(ast.parse(pair[0])) if isinstance(n, ast.Name | ast.Constant))
        leaf = rng.choice(list(leaves))
        change = {ast.dump(leaf): _change(rng, leaf)}
        pair = [_replaced(side, lambda node: change.get(ast.dump(node))) for side in pair]
    operands = {name: _expression(rng, rng.choice((0, 0, 1, 1, 2))) for name in "xyz"}
    context = _around(rng, "HOLE", rng.choice("xyz")) if rng.random() < 0.4 else "HOLE"
    filled = (
        _replaced(side, lambda node: operands.get(getattr(node, "id", None))) for side in pair
    )
    before, after = (_replaced(context.replace("HOLE", f"({x})"), lambda _: None) for x in filled)
    while not both:
        changed = _replaced(after, lambda node: rng.random() < 0.06 and _change(rng, node))
        if changed not in (before, after):
            return before, changed
    return before, after


class _Noise(TorchDispatchMode):
    """Moves each result that may have been rounded, to find those that rounding decides."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) != torch.float64 or op.is_view:
            return result
        if torch.Tag.pointwise in op.tags or "softmax" in op.name() or "mm" in op.name():
            exact = (result * 64).frac() == 0
            exact &= ~(result.abs() > 1e9) & (op.overloadpacket not in _SATURATING)
            result.mul_(1 + torch.randn_like(result) * 1e-13 * ~exact)
        return result


_SATURATING = torch.ops.aten.tanh, torch.ops.aten.sigmoid, torch.ops.aten._softmax


def _run(expression, sample):
    return function(expression)(*(t.clone() for t in sample)).double()


def _close(a, b):
    return torch.isclose(a, b, rtol=1e-6, atol=1e-6, equal_nan=True)


def differ(before, after):
    """True if some element is finite on both sides, and differs by more than rounding explains."""
    for sample in _SAMPLES:
        results = [_run(side, sample) for side in (before, after)]
        differs = ~_close(*results) & results[0].isfinite() & results[1].isfinite()
        for _ in range(20):
            if not differs.any():
                break
            with _Noise():
                noisy = [_run(side, sample) for side in (before, after)]
            differs &= _close(noisy[0], results[0]) & _close(noisy[1], results[1])
        if differs.any():
            return True
    return False


def survey(seeds, false_proofs, tally=None):
    """Count each mutant that runs as "proved" or "not proved"."""
    tally = Counter() if tally is None else tally
    for seed in seeds:
        pair = mutant(random.Random(seed))
        try:
            if pair[0] == pair[1] or len({_run(side, _SAMPLES[0]).shape for side in pair}) > 1:
                continue
        except Exception:
            continue
        proved = prove(*map(function, pair), _SAMPLES[0], seed % 8).proved
        tally["proved" if proved else "not proved"] += 1
        if proved and differ(*pair):
            false_proofs.append((seed, *pair))
    return tally
