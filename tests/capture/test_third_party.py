"""A slice of `tools/third_party_passes.py`: unmodified passes, each beside a spoilt twin."""

import pytest

import vkpass
from tests.cases.optional import need
from tools.third_party_cases import CASES
from tools.third_party_passes import is_caught, reports
from tools.third_party_programs import edge, exported, mlp

SLICE = (
    "torch:fuse",
    "torch:split_const_subgraphs",
    "torch:ExportedProgram.run_decompositions",
    "executorch:to_edge",
    "executorch:constant_prop_pass",
    "executorch:MeanToSumDiv",
    "executorch:FuseBatchNormPass",
    "torchao:prepare_pt2e",
    "torchao:convert_pt2e",
)


@pytest.mark.parametrize("name", SLICE)
def test_the_pass_is_ok_and_its_twin_is_refuted(name):
    need("executorch.exir")
    (case,) = (case for case in CASES.values() if case.name == name)
    sound, twin = reports(case)
    assert sound.ok, str(sound)
    assert is_caught(twin), str(twin)


def test_an_expectation_may_name_an_edge_op():
    ops = need("executorch.exir.dialects._ops").ops.edge.aten
    expect = [vkpass.absent(op) for op in (ops.relu, ops.relu.default, ops.sin)]
    report = vkpass.verify(*edge(*mlp()), [lambda graph: None], expect=expect)
    assert [each.met for each in report.expectations] == [False, False, True]


def test_code_that_a_delegate_compiles_is_not_cleared():
    to_edge = need("executorch.exir").to_edge
    backend = need("executorch.backends.xnnpack.partition.xnnpack_partitioner")

    def lower(program):
        return to_edge(program).to_backend(backend.XnnpackPartitioner())

    (step,) = vkpass.verify(*exported(*mlp()), [lower]).steps
    assert step.verdict == "unknown" and step.runs
