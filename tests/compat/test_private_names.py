"""A private name that has gone is reported as that, and never as a fault of the user's."""

import re
from pathlib import Path

import pytest
import torch

import vkpass
from vkpass import compat
from vkpass.results import UnsupportedVersion

REQUIRED_NAME = re.compile(r'require\(\s*"([\w.:]+)"')


def test_every_required_name_exists_in_this_torch():
    pytest.importorskip("triton")
    sources = [path.read_text() for path in Path(compat.__file__).parent.glob("*.py")]
    names = {name for source in sources for name in REQUIRED_NAME.findall(source)}
    assert len(names) > 50
    for name in sorted(names):
        compat.require(name)


@pytest.mark.parametrize(
    ("module", "name", "stage"),
    [
        ("torch.fx._lazy_graph_module", "_use_lazy_graph_module", "aten"),
        ("torch._inductor.compile_fx", "_recursive_pre_grad_passes", "pre_grad"),
        ("torch._inductor.compile_fx", "_recursive_post_grad_passes", "post_grad"),
        ("torch._dynamo.pgo", "get_code_state", "post_grad"),
    ],
)
def test_verify_names_what_has_gone_and_the_version(module, name, stage, monkeypatch):
    monkeypatch.delattr(compat.require(module), name)
    with pytest.raises(UnsupportedVersion) as raised:
        vkpass.verify(lambda x: x.sin(), (torch.ones(2),), ["cleanup"], stage=stage)
    assert name in str(raised.value) and torch.__version__ in str(raised.value)
