"""Only a generator that outlives the call is state."""

import pytest
import torch
from torch.fx import Graph, GraphModule

import vkpass
from tests.rewriting import aten, randn
from vkpass.numeric.running.conditions import Conditions
from vkpass.numeric.running.subjects import GraphSubject
from vkpass.results import Kind
from vkpass.values.seeds import random_state_kept

X = randn(4)


def noise(seed):
    return torch.randn(4, generator=torch.Generator().manual_seed(seed))


TABLE = noise(0)


@torch.library.custom_op("test_generators::add_noise", mutates_args=())
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + noise(0)


add_noise.register_fake(torch.empty_like)
ADD_NOISE = torch.ops.test_generators.add_noise.default


def refutations(before, after):
    [step] = vkpass.compare(before, after, (X,)).steps
    return {finding.kind for finding in step.findings if finding.verdict == "refuted"}


@pytest.mark.parametrize("drawing", [lambda x: x + noise(0), lambda x: add_noise(x)])
def test_one_side_may_create_a_generator(drawing):
    vkpass.compare(drawing, lambda x: x + TABLE, (X,)).assert_ok()
    vkpass.compare(lambda x: x + TABLE, drawing, (X,)).assert_ok()


def test_other_numbers_from_a_created_generator_are_refuted():
    assert refutations(lambda x: x + TABLE, lambda x: x + noise(1)) == {Kind.VALUE}


@pytest.mark.parametrize("limit", [0, 100], ids=["always", "only on large inputs"])
def test_a_lost_draw_from_an_outside_generator_is_refuted(limit):
    generator = torch.Generator().manual_seed(1)
    state = generator.get_state()

    def drawing(x):
        if x.abs().max() > limit:
            torch.rand(4, generator=generator)
        return x + noise(0)

    assert refutations(drawing, lambda x: x + TABLE) == {Kind.RANDOM_STREAM}
    assert torch.equal(state, generator.get_state())


def test_a_pass_may_replace_an_op_that_creates_a_generator():
    def fold(graph):
        [node] = graph.find_nodes(op="call_function", target=ADD_NOISE)
        graph.owning_module.register_buffer("table", TABLE)
        with graph.inserting_before(node):
            node.target, node.args = aten.add.Tensor, (node.args[0], graph.get_attr("table"))

    vkpass.verify(lambda x: add_noise(x), (X,), [fold]).assert_ok()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="make_fx cannot trace a generator")
def test_a_model_that_creates_a_generator_matches_its_trace():
    def swap(graph):
        [node] = graph.find_nodes(op="call_function", target=aten.add.Tensor)
        node.args = node.args[::-1]

    vkpass.verify(lambda x: x + noise(0), (X,), [swap]).assert_ok()


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        return x + torch.randn(4, generator=self.generator)


def test_the_generator_of_a_submodule_is_state_though_each_run_copies_it():
    graph = Graph()
    graph.output(graph.call_module("noisy", (graph.placeholder("x"),)))
    subject = GraphSubject(GraphModule({"noisy": Noisy()}, graph))
    with random_state_kept():
        assert len(subject.run([X], Conditions()).generator_states) == 1
