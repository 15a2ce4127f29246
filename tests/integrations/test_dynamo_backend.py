import warnings

import pytest
import torch
from torch._inductor import compile_fx

from tests.watching.compiling import aten, commute, no_code_generation, swap, wave, waves

POST = "post_grad_custom_post_pass"


@pytest.fixture(autouse=True)
def interpreted():
    torch._dynamo.reset()
    with no_code_generation():
        yield
    torch._dynamo.reset()


def test_a_sound_compile_reports_once_and_warns_of_nothing(capsys):
    compiled = torch.compile(wave, backend="vkpass", options={POST: commute})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "vkpass")
        for _ in range(2):
            assert torch.allclose(compiled(*waves()), wave(*waves()))
    assert capsys.readouterr().err.count(f"{POST}: commute") == 1


def test_a_backward_graph_that_is_compiled_later_is_reported_then(capsys):
    main = compile_fx._compile_fx_main
    options = {POST: swap(aten.cos.default, aten.sin.default)}
    result = torch.compile(wave, backend="vkpass", options=options)(*waves(grad=True))
    assert "refuted" not in capsys.readouterr().err
    assert compile_fx._compile_fx_main is main
    with pytest.warns(RuntimeWarning, match=f"vkpass refuted {POST}: swap_ops"):
        result.sum().backward()
    assert "swap_ops on backward" in capsys.readouterr().err
