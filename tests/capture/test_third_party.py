"""A slice of `tools/third_party_passes.py`: unmodified passes, each beside a spoilt twin."""

import pytest

from tests.cases.optional import need
from tools.third_party_cases import CASES
from tools.third_party_passes import is_caught, reports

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
