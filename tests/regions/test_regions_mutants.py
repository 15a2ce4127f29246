"""Regions alone judge mutants of random view and write programs, and real runs judge them."""

import random
from collections import Counter

from torch.fx.experimental.proxy_tensor import make_fx

from tests.prover import programs
from vkpass.numeric.settings import Settings
from vkpass.regions import checking as regions
from vkpass.regions import confirming
from vkpass.values.example import Example
from vkpass.values.snapshot import InvalidGraph, snapshot

MUTATIONS = (programs.bypass, programs.drop, programs.move, programs.rewire, programs.reinplace)


def observed(module, layouts):
    """Outputs, their aliasing and strides, the inputs' buffers and the random stream."""
    runs = [programs.behaviour(module.graph, layouts, seed, seed + 7.0) for seed in range(3)]
    for run in runs:
        for i, (shape, dtype, place, values) in enumerate(run[0] if run else ()):
            run[0][i] = shape, dtype, place and place[::2], values
    return repr(runs).replace("-0.0", "0.0")


def judged_mutant(seed):
    rng = random.Random(seed)
    graph, layouts = programs.generate(rng)
    trace = make_fx(lambda *inputs: programs.execute(graph, inputs), tracing_mode="fake")
    before = snapshot(trace(*programs.make_inputs(layouts, 0)[1]))
    after = snapshot(before)
    try:
        rng.choice(MUTATIONS)(rng, after.graph)
        after = snapshot(after, sort=False)
    except (IndexError, ValueError, InvalidGraph):  # the mutation does not apply
        return None
    evidence = regions.check_regions(before, after, Example.without_data(before), Settings())
    verdict = "refuted" if evidence.refuted else "tested" if evidence.clean else None
    return observed(before, layouts) == observed(after, layouts), verdict


def test_no_wrong_mutant_passes_and_no_right_one_is_refuted(monkeypatch):
    monkeypatch.setattr(confirming, "_LARGEST_WHOLE_GRAPH", 0)
    outcomes = Counter(map(judged_mutant, range(60, 110)))
    assert not outcomes[False, "tested"]
    assert not outcomes[True, "refuted"]
    assert outcomes[False, "refuted"] >= 5
    assert outcomes[True, "tested"] >= 5
