"""The files of a bug report as the model of a command."""

import zipfile
from pathlib import Path

import pytest
import torch
from torch._dynamo.repro.after_aot import save_graph_repro
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx.experimental.proxy_tensor import make_fx

from tests.integrations.project import case

PT2, RUNNABLE = "model.pt2", "fx_graph_runnable.py"


class Model(torch.nn.Linear):
    def forward(self, x):
        return ((super().forward(x).clone() + x).relu(),)


def function(x, y):
    return ((x.clone() + y).relu(),)


def write_runnable(**options):
    args = torch.randn(3, 4), torch.randn(3, 4)
    module = make_fx(function, **options)(*args)
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    # torch writes out every Triton kernel that the process has traced, also in earlier tests.
    with Path(RUNNABLE).open("w") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_side_table, "id_to_kernel", {})
        patch.setattr(kernel_side_table, "constant_args", {})
        save_graph_repro(file, module, fakes if options else args, "inductor")


@pytest.fixture(params=[PT2, RUNNABLE])
def saved(request, project):
    if request.param == RUNNABLE:
        write_runnable()
    else:
        shapes = ({0: torch.export.Dim("rows")},)
        program = torch.export.export(Model(4, 4), (torch.randn(3, 4),), dynamic_shapes=shapes)
        torch.export.save(program, PT2)
    return Path(request.param)


def verify(cli, path, name="drop_clones"):
    return cli(f"verify {path} --no-shrink --pass my_passes.py:{name}")


def test_a_pass_is_judged_on_the_file(cli, saved):
    assert [verify(cli, saved, name).code for name in ("drop_clones", "subtract")] == [0, 1]


def test_a_suite_may_name_the_file(cli, saved, forked_workers):
    Path("vkpass.toml").write_text(case("saved").replace("my_models.py:build", saved.name))
    assert cli("ci").code == 0


@pytest.mark.parametrize("kept", [0, 0.3, 0.6, 0.8])
def test_a_truncated_file_is_named(cli, saved, kept):
    whole = saved.read_bytes()
    end = whole.find(b"mod = Repro()") if saved.name == RUNNABLE else len(whole)
    saved.write_bytes(whole[: int(end * kept)])
    result = verify(cli, saved)
    assert result.code == 2 and f"{saved} is truncated" in result.err


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("<html>Not found</html>"),
        lambda path: torch.save({"weight": torch.ones(2)}, path),
        lambda path: zipfile.ZipFile(path, "w").close(),
    ],
    ids=["page", "checkpoint", "archive"],
)
@pytest.mark.parametrize("name", [PT2, RUNNABLE])
def test_a_foreign_file_is_named(cli, name, write):
    write(Path(name))
    result = verify(cli, name)
    assert result.code == 2 and name in result.err and "Traceback" not in result.err


def test_a_runnable_may_be_renamed_and_saved_on_windows(cli):
    write_runnable()
    text = Path(RUNNABLE).read_text().replace("\n", "\r\n")
    Path("repro.py").write_bytes(text.encode("utf-8-sig"))
    assert verify(cli, "repro.py").code == 0


def test_a_runnable_from_a_gpu_runs_on_the_cpu(cli):
    write_runnable()
    text = Path(RUNNABLE).read_text()
    on_gpu = text.replace("None, 48)", "None, 48, device=device(type='cuda', index=0))")
    assert on_gpu != text
    Path(RUNNABLE).write_text(on_gpu)
    assert cli(f"verify {RUNNABLE} --pass my_passes.py:drop_clones --device cpu").code == 0


def test_a_program_from_a_gpu_runs_on_the_cpu(cli, monkeypatch):
    program = torch.export.export(Model(4, 4), (torch.randn(3, 4),))
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.export.save(program, "cpu.pt2")
    with zipfile.ZipFile("cpu.pt2") as old, zipfile.ZipFile(PT2, "w") as new:
        for name in old.namelist():
            on_gpu = b'"type": "cuda", "index": 0'
            new.writestr(name, old.read(name).replace(b'"type": "cpu", "index": null', on_gpu))
    assert on_gpu in Path(PT2).read_bytes()
    result = cli(f"verify {PT2} --pass my_passes.py:drop_clones --device cpu")
    assert result.code == 0, result.err


def test_a_runnable_with_dynamic_sizes_is_judged(cli):
    write_runnable(tracing_mode="symbolic")
    assert [verify(cli, RUNNABLE, name).code for name in ("drop_clones", "subtract")] == [0, 1]
