"""Sound passes are proved on the shipped models, and known faulty passes never are."""

import importlib
from pathlib import Path

import pytest
import torch

from tests.prover.pairs import assumes, calls, edited, matrix
from tests.prover.pipelines import PIPELINES, edits, inductor_config, proof_of
from tests.prover.programs import bump, rotate
from vkpass.compat.core import TRITON_FUNCTIONAL
from vkpass.models import decoder, gated_layer_norm, rotary_slice_scatter
from vkpass.prover import prove

CASES = sorted(path.stem for path in (Path(__file__).parents[1] / "cases/passes").glob("[a-z]*.py"))


def assert_all_proved(made):
    assert made
    for edit, example in made:
        proof = proof_of(edit, example)
        assert proof.proved, f"{edit.name}: {proof.reason}"


@pytest.mark.parametrize(("dynamic", "v2"), [(False, True), (True, False)])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_passes_that_move_memory_are_proved(pipeline, dynamic, v2, device):
    stage, passes = PIPELINES[pipeline]
    model, args = rotary_slice_scatter.build(device=device)
    with inductor_config.patch(enable_auto_functionalized_v2=v2):
        assert_all_proved(edits(model, args, passes, stage=stage, dynamic=dynamic))


def test_a_model_with_no_weights_is_proved():
    assert_all_proved(edits(*decoder.llama_70b(layers=1), ["functionalize", "defunctionalize"]))


def test_triton_launches_are_proved_and_their_writes_seen():
    pytest.importorskip("triton")
    made = edits(*gated_layer_norm.build(kernels="triton"), ["wrap-triton", "functionalize"])
    assert_all_proved(made)
    edit, example = made[-1]
    assert assumes(proof_of(edit, example), "Triton kernels")

    def other_grid(graph):
        (node,) = calls(graph, TRITON_FUNCTIONAL)
        node.update_kwarg("grid", [(7, 1, 1)])

    def write_over_an_input(graph):
        (node,) = calls(graph, TRITON_FUNCTIONAL)
        arguments = node.kwargs["kwargs"]
        source = next(value for value in arguments.values() if isinstance(value, torch.fx.Node))
        node.update_kwarg("kwargs", {**arguments, node.kwargs["tensors_to_clone"][0]: source})
        node.update_kwarg("tensors_to_clone", node.kwargs["tensors_to_clone"][1:])

    for fault in (other_grid, write_over_an_input):
        assert not prove(edit.before, edited(edit.after, fault), inputs=example.values).proved


def test_splits_are_coalesced():
    def step(x):
        return x.split(2, 1)[0] + x.split([2, 2, 2], -1)[2]

    def coalesce(graph):
        first, second = (node for node in graph.nodes if "split" in str(node.target))
        second.replace_all_uses_with(first)
        graph.erase_node(second)

    assert_all_proved(edits(step, (matrix(),), [coalesce], stage="post_grad"))


def test_inductors_scatters_are_reinplaced():
    def step(cache, x, positions):
        cache[0, 1:3] = x[:2].sin()
        cache[1].diagonal().add_(1)
        cache[2].index_put_((positions,), x[:2])
        return cache.sum()

    stage, passes = PIPELINES["Inductor"]
    args = torch.zeros(3, 4, 6), matrix(), torch.tensor([0, 2])
    made = edits(step, args, passes, stage=stage)
    assert "reinplace" in [edit.name for edit, _ in made]
    assert_all_proved(made)


def _cloned_slice(x):
    part = x[2:4].clone()
    bump(part)
    return part * 2


def _reads_its_output(x):
    rotate(x, x.clone())
    return x + 1


@pytest.mark.parametrize("step", [_cloned_slice, _reads_its_output])
def test_a_chain_of_inductors_passes_is_proved_only_if_it_is_right(step):
    stage, passes = PIPELINES["Inductor"]
    made = edits(step, (matrix(),), passes, stage=stage)
    first, last = made[0][0].before, made[-1][0].after
    right = torch.equal(first(matrix())[0], last(matrix())[0])
    assert right or not all(proof_of(*each).proved for each in made)


@pytest.mark.parametrize("name", CASES)
def test_a_faulty_pass_is_never_proved(name):
    case = importlib.import_module(f"tests.cases.passes.{name}")
    with inductor_config.patch(case.CONFIG):
        made = edits(*case.build(), [case.faulty], stage="post_grad", dynamic=case.DYNAMIC)
    assert made
    assert not all(proof_of(*each).proved for each in made)
