import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import config, inductor_prims

import vkpass
from tests.fuzzing import subjects as s
from tests.fuzzing.subjects import failures, program_of, statements
from tests.rewriting import randn, retarget
from vkpass.numeric.inputs.variants import LAYOUTS
from vkpass.programs.imports import Imports
from vkpass.programs.printing import literal
from vkpass.programs.reproducers import _tensor_source
from vkpass.programs.transport import pack
from vkpass.verifying import verify

aten = torch.ops.aten


def path_of(report):
    return Path(failures(report)[0].findings[0].counterexample.reproducer)


def run_test_in(path):
    s.load_reproducer(path)[1]()


def test_pytest_fails_on_the_file_until_the_pass_is_mended(tmp_path, monkeypatch):
    with config.patch(fallback_random=True):
        path = path_of(s.fuzz_centre(s.add_to_sub_dropping_alpha, reproducers=tmp_path))
    assert "fallback_random" in path.read_text()
    # The file has to find the pass by itself.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    elsewhere = os.pathsep.join(p for p in paths if p and not Path(p, "tests").is_dir())
    environment = {**os.environ, "PYTHONPATH": elsewhere}
    command = [sys.executable, "-m", "pytest", "-q", path.name]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed" in result.stdout and "[value]" in result.stdout
    monkeypatch.setenv("MENDED", "1")
    run_test_in(path)


def scaled(x, mean, w):
    return torch.add((x @ w).sin(), mean.neg(), alpha=3).relu().sum(0), x.cos()


def scaled_args():
    return randn(6, 16), randn(8), randn(16, 8)


def test_verify_shrinks_a_refutation_and_changes_nothing_else():
    whole, shrunk = (
        verify(scaled, scaled_args(), [s.add_to_sub_dropping_alpha], shrink=on)
        for on in (False, True)
    )
    assert statements(shrunk.steps[0])[-2:] == [
        "add = aten.add.Tensor(sin, neg, alpha=3)",
        "return add",
    ]
    shrunk.steps[0].findings[0].counterexample.program = None
    assert shrunk.to_json() == whole.to_json()


def test_verify_says_why_it_wrote_no_file(tmp_path):
    args = [tensor.to("meta") for tensor in scaled_args()]
    report = verify(scaled, args, [s.add_to_sub_dropping_alpha], reproducers=tmp_path)
    assert report.verdict == "refuted" and "no reproducer was written" in report.notes[-1]


def test_a_pass_without_a_name_leaves_one_line_which_is_then_kept(tmp_path):
    nameless = retarget(aten.sin.default, aten.cos.default)
    nameless.__name__ = 'wrong """\nimport os'
    report = verify(scaled, scaled_args(), [nameless], reproducers=tmp_path)
    path = path_of(report)
    [marked] = [line for line in path.read_text().splitlines() if "FILL IN" in line]
    assert "cannot be imported" in str(report)
    with pytest.raises(vkpass.UsageError):
        run_test_in(path)
    path.write_text(path.read_text().replace(marked, "PASSES = [lambda graph: None]"))
    assert path_of(verify(scaled, scaled_args(), [nameless], reproducers=tmp_path)) == path
    run_test_in(path)


def read_before_the_write(graph):
    graph.find_nodes(op="call_function", target=aten.add_.Tensor)[0].prepend(
        graph.find_nodes(op="call_function", target=aten.sin.default)[0]
    )


def test_saved_inputs_keep_strides_and_shared_storage(tmp_path):
    def model(a, b):
        a.add_(1)
        return b.sin()

    base = randn(3, 3)
    report = verify(model, [base[1:], base.t()], [read_before_the_write], reproducers=tmp_path)
    saved = torch.load(path_of(report).with_suffix(".pt"), weights_only=True)
    a, b = saved["inputs"]
    assert a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    assert (saved["version"], a.storage_offset(), b.stride()) == (1, 3, (1, 3))
    with pytest.raises(vkpass.VerificationError):
        run_test_in(path_of(report))


def test_a_raw_triton_launch_is_printed_as_one(tmp_path):
    pytest.importorskip("triton")
    from vkpass.models import gated_layer_norm

    def skip_launches(graph):
        for node in [node for node in graph.nodes if "kernel_idx" in node.kwargs]:
            graph.erase_node(node)

    report = verify(
        *gated_layer_norm.build(tokens=1, width=4), [skip_launches], reproducers=tmp_path
    )
    assert "_kernel[(" in program_of(report.steps[0])
    assert "from vkpass.models.triton_kernels import" in path_of(report).read_text()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_a_tensor_survives_source_and_transport(layout, dtype):
    data = randn(3, 4) * 3
    data[0, :2] = torch.tensor([-torch.inf, -0.0])
    tensor = LAYOUTS[layout](data.to(dtype))
    for copy in (eval(_tensor_source(tensor)), pickle.loads(pack(tensor))):
        assert torch.equal(copy, tensor) and copy.dtype == dtype
        assert (copy.stride(), copy.storage_offset()) == (tensor.stride(), tensor.storage_offset())


def test_literals_read_back():
    value = [-0.0, -torch.inf, (1,), slice(None, -1), torch.half, torch.channels_last, "'\n", ...]
    assert repr(eval(literal(value))) == repr(value)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("cleanup", "'cleanup'"),
        (s.Renamer("add"), "Renamer(old='add')"),
        (s.Renamer("add", "mul").__call__, "Renamer(old='add', new='mul').__call__"),
        (vkpass.on_module(s.add_to_sub), "vkpass.on_module(add_to_sub)"),
        (functools.partial(s.add_to_sub, graph=1), "partial(add_to_sub, graph=1)"),
        (lambda graph: None, None),
    ],
)
def test_passes_are_spelt_by_import_path(value, text):
    assert Imports([], set()).spell(value) == text


CACHE = torch.zeros(2)


def test_the_file_imports_declared_state_and_keeps_gradients_off(tmp_path):
    def wrong(graph):
        for node in graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"

    options = {"stage": "pre_grad", "backward": False, "state": {"cache": CACHE}}
    text = path_of(
        verify(lambda x: x.sin(), [randn(2)], [wrong], reproducers=tmp_path, **options)
    ).read_text()
    assert "state={'cache': CACHE}" in text and "import CACHE" in text and "backward=False" in text


def test_the_file_imports_a_prim_that_only_inductor_defines(tmp_path):
    def model(x):
        return inductor_prims.fma(x, x, x).sin()

    graph_pass = retarget(inductor_prims.fma, aten.lerp.Tensor)
    report = verify(model, [randn(3)], [graph_pass], stage="post_grad", reproducers=tmp_path)
    assert "\nimport torch._inductor.inductor_prims  # noqa" in path_of(report).read_text()
