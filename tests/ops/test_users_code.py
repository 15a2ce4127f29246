import contextlib
import json
import os

import numpy
import pytest
import torch

import vkpass
from vkpass import models, passes
from vkpass.ops import origin

ENGINE = os.path.dirname(vkpass.__file__)


@pytest.mark.parametrize(
    ("module", "expected"),
    [(m, False) for m in (contextlib, json, numpy, torch.fx, vkpass, origin)]
    + [(m, True) for m in (models, passes)],
)
def test_a_module_and_its_file_agree_on_whether_they_are_the_users(module, expected):
    assert origin.is_users_file(module.__file__) is expected
    assert origin.is_users_module(module.__name__) is expected


def test_a_folder_is_not_mistaken_for_one_whose_name_it_extends():
    assert origin.is_users_file(os.path.join(ENGINE + "_cases", "kernel.py"))
    assert origin.is_users_file(os.path.join(os.path.dirname(torch.__file__) + "vision", "ops.py"))
    assert origin.is_users_file(os.path.join(ENGINE, "passes", "as_in_a_wheel.py"))
    assert origin.is_engine_file(os.path.join(ENGINE, "passes_of_the_engine.py"))


def test_a_node_gets_the_innermost_line_of_the_users_code():
    node = torch.fx.Graph().placeholder("x")
    node.stack_trace = (
        '  File "/app/model.py", line 3, in forward\n    return block(x)\n'
        '  File "/app/no_source.py", line 9, in block\n'
        f'  File "{torch.nn.functional.__file__}", line 5, in relu\n    return x\n'
    )
    assert origin.source_line(node) == "no_source.py:9"
    node.stack_trace = node.stack_trace.replace("/app/no_source.py", json.__file__)
    assert origin.source_line(node) == "model.py:3: return block(x)"
