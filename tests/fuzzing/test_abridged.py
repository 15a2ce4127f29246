"""A search may trace with the abridged AOTAutograd only where that changes no result."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
import torch.nn.functional as F

import vkpass
from tests.fuzzing import subjects as s
from tests.fuzzing.test_mutations import MODELS, splitting, storing, writing
from tests.rewriting import add_dead_clone, randn
from vkpass.capture.calling import resolve_passes
from vkpass.compat import abridged, private, replay
from vkpass.compat.core import storage_id
from vkpass.fuzzing import mutations
from vkpass.fuzzing.job import Job
from vkpass.fuzzing.origins import aimed, programs_of
from vkpass.fuzzing.probing import Method, probe
from vkpass.fuzzing.running import run
from vkpass.numeric.recipes import GIVEN
from vkpass.ops.declarations import Declarations

IN_FULL, ABRIDGED = Method((GIVEN,)), Method((GIVEN,), abridged=True)


def decomposing(x, weight):
    return F.silu(F.layer_norm(x, [8])) @ weight


ARGUMENTS = {model: MODELS[model] for model in (splitting, writing, storing)}
ARGUMENTS[decomposing] = randn(2, 4, 8).bfloat16(), torch.nn.Parameter(randn(8, 3).bfloat16())


def start(model, args, passes):
    job = Job(model, resolve_passes(passes), "post_grad", False, False, False, 0, Declarations())
    [program] = programs_of(job, args, None, largest=1000)
    return job, aimed(run(program, job.declarations))


def layouts(value):
    if isinstance(value, list | tuple):
        return [layouts(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value.dtype, value.shape, value.stride(), value.storage_offset()


@pytest.mark.parametrize("model", ARGUMENTS)
def test_a_pass_gets_the_same_graph(model):
    seen = []

    def look(graph):
        seen.append([(node.format_node(), layouts(node.meta.get("val"))) for node in graph.nodes])

    job, origin = start(model, ARGUMENTS[model], [look])
    compared = 0
    for program in [origin, *islice(mutations.systematic(origin, []), 0, 100, 4)]:
        if probe(job, program, ABRIDGED).abridged and probe(job, program, IN_FULL).program:
            assert seen[-2] == seen[-1]
            compared += 1
    assert compared > 12


def scaled(number):
    return lambda x, y: F.silu(x * number) + y


X, Y = randn(4, 4), randn(4, 4, seed=1)

# The model and its arguments, in an earlier program and in this one.
EARLIER_AND_NOW = {
    "equal": ((scaled(1), (X, Y)), (scaled(1), (Y, X))),
    "a number's type": ((scaled(2), (X, Y)), (scaled(2.0), (X, Y))),
    "the sign of zero": ((scaled(0.0), (X, Y)), (scaled(-0.0), (X, Y))),
    "a dtype": ((scaled(2), (X, Y)), (scaled(2), (X.half(), Y))),
    "strides": ((scaled(2), (X, Y)), (scaled(2), (X.T, Y.T))),
    "one tensor twice": ((lambda x, y: x * x - y, (X, Y)), (lambda x, y: x * y - y, (X, Y))),
    "a view": ((lambda x, y: (x * y).view(16), (X, Y)),) * 2,
}


def graphs_after(earlier, now):
    """What a pass gets with the traces of the earlier program, and with none."""
    seen = []

    def look(graph):
        storages = {}
        seen.append([])
        for node in list(graph.nodes)[:-1]:
            value = node.meta["val"]
            storage = storages.setdefault(storage_id(value), len(storages))
            origin = node.stack_trace, str(node.meta.get("original_aten")), sorted(node.meta)
            seen[-1].append((node.format_node(), layouts(value), storage, origin))

    job, program = start(*earlier, [look])
    assert probe(job, program, ABRIDGED).abridged and any(job.traces.values())
    for each in (job, replace(job, traces={})):
        assert probe(each, start(*now, [look])[1], ABRIDGED).abridged
    return seen[-2:]


@pytest.mark.parametrize("name", EARLIER_AND_NOW)
def test_an_earlier_trace_changes_no_graph(name):
    repeated, fresh = graphs_after(*EARLIER_AND_NOW[name])
    assert repeated == fresh


def test_it_would_if_calls_were_told_apart_less_well(monkeypatch):
    described = replay._described
    monkeypatch.setattr(replay, "_described", lambda op, *rest: (op, described(op, *rest)[1]))
    repeated, fresh = graphs_after(*EARLIER_AND_NOW["a number's type"])
    assert repeated != fresh


def test_a_fault_is_taken_only_from_the_real_one():
    job, program = start(s.centre, s.centre_args(), [lambda graph: 1 / 0])
    result = probe(job, program, ABRIDGED)
    assert result.faults and not result.abridged


def test_an_output_that_aotautograd_makes_anew_is_left_to_it():
    job, program = start(lambda x: x.add_(1)[1:], [randn(3, 2)], [add_dead_clone])
    result = probe(job, program, ABRIDGED)
    assert result.judged and not result.abridged


@pytest.mark.parametrize(
    ("graph_pass", "verdict"), [(s.add_to_sub_dropping_alpha, "refuted"), (s.add_to_sub, "tested")]
)
def test_a_pass_that_tells_the_two_apart_is_searched_with_the_real_one(
    graph_pass, verdict, monkeypatch
):
    trace = abridged._trace

    def marked(*args):
        module = trace(*args)
        module.graph.output_node().meta["abridged"] = True
        return module

    def choosy(graph):
        if "abridged" not in graph.output_node().meta:
            graph_pass(graph)

    monkeypatch.setattr(abridged, "_trace", marked)
    report = vkpass.fuzz(s.centre, s.centre_args(), [choosy], stage="post_grad", programs=30)
    assert report.verdict == verdict and report.figures["fired"] > 1


def test_what_a_pass_compiles_for_itself_is_not_abridged():
    backends = private("torch._dynamo.backends.common")
    real, seen = backends.aot_module_simplified, []
    job, program = start(
        s.centre, s.centre_args(), [lambda _: seen.append(backends.aot_module_simplified)]
    )
    assert probe(job, program, ABRIDGED).abridged
    assert seen == [real]
