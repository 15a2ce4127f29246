"""A search on a GPU is contained. Without one, CPU tensors are made to take the same path."""

import ctypes
import dataclasses
import io
import os
import pickle
import threading

import pytest
import torch

import vkpass
from tests.fuzzing import subjects as s
from tests.fuzzing.subjects import failures, program_of
from tests.rewriting import randn, retarget
from vkpass.programs import placement, portable
from vkpass.programs.program import Call, Input, Program, Ref

aten = torch.ops.aten


@pytest.fixture
def gpu(device, monkeypatch):
    monkeypatch.setattr(placement, "uses_a_gpu", lambda tensors: True)
    yield device
    assert torch.ones(2, device=device).sum().item() == 2


def copy_of(value):
    return pickle.load(io.BytesIO(portable._dumps(value)))


def test_a_closure_keeps_the_globals_of_its_module_and_the_cells_that_it_shares():
    count = 0

    def bump():
        nonlocal count
        count += 1
        return CACHE

    bump_copy, read_copy = copy_of((bump, lambda: count))
    assert bump_copy() is CACHE and (read_copy(), count) == (1, 0)


def test_closures_and_local_classes_are_sent_by_value():
    calls, weight = [], randn(3, 2).t()

    def factorial(n, *, start=1):
        calls.append(n)
        return n * factorial(n - 1) if n else start

    @dataclasses.dataclass
    class Options:
        op: object = aten.mul.Tensor

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.options = Options()

        @property
        def factor(self):
            return factorial(3)

        def forward(self, x):
            return self.options.op(x, weight) * self.factor

    scale, seen = copy_of((Scale(), calls))
    assert torch.equal(scale(torch.ones(3)), weight * 6)
    assert seen == [3, 2, 1, 0] and not calls


class Locked:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, graph):
        s.add_to_sub(graph)


LOCKED = Locked()


def test_what_pickle_refuses_is_sent_by_name_if_it_has_one():
    assert pickle.loads(portable.Portable([LOCKED], [])._value)[1] == [LOCKED]
    with pytest.raises(portable.NotPortable):
        portable.Portable([Locked()], [])


CACHE = torch.zeros(2)


def test_declared_state_is_sent_by_name_or_not_at_all():
    assert pickle.loads(portable.Portable(CACHE, [], [CACHE])._value)[1] is CACHE
    with pytest.raises(portable.NotPortable):
        portable.Portable(None, [], [CACHE.clone()])


def test_a_copy_for_the_cpu_keeps_layouts_and_moves_device_arguments():
    whole = randn(4, 4)
    call = Call("aten._to_copy.default", (Ref("x"),), {"device": torch.device("cuda")}, ("z",))
    program = Program({"x": Input(whole.t()), "y": Input(whole[1])}, (call,), ("z",))
    moved = placement.on_the_cpu(program)
    x, y = moved.tensors
    assert moved.calls[0].kwargs == {"device": torch.device("cpu")}
    assert x.stride() == (1, 4) and y.data_ptr() == x[0, 1].data_ptr() != whole[1].data_ptr()


def test_a_closure_that_segfaults_is_contained(gpu, monkeypatch):
    monkeypatch.setattr("vkpass.programs.failures.Shrinker.smallest", lambda *_, **__: None)

    @torch.library.custom_op("fuzz_devices::rectify", mutates_args=())
    def rectify(x: torch.Tensor) -> torch.Tensor:
        return x.relu()

    rectify.register_fake(torch.empty_like)
    keyword = "alpha"

    def dies_on_a_keyword(graph):
        if any(keyword in node.kwargs for node in graph.nodes):
            ctypes.string_at(0)
        s.add_to_sub(graph)

    def model(x, mean):
        return torch.ops.fuzz_devices.rectify(x + mean.neg())

    monkeypatch.setattr("vkpass.fuzzing.search.Search._is_over", lambda self: self._results.failing)
    args = [tensor.to(gpu) for tensor in s.centre_args()]
    report = vkpass.fuzz(model, args, [dies_on_a_keyword], timeout=300)
    [step] = failures(report)
    assert step.findings[0].kind == "process-died" and "alpha" in program_of(step)
    assert report.steps[0].device == gpu and not report.findings


def test_a_pass_that_cannot_be_sent_is_searched_on_the_cpu_which_clears_nothing(gpu):
    args, lock = [tensor.to(gpu) for tensor in s.centre_args()], threading.Lock()
    assert vkpass.fuzz(s.centre, args, [Locked()], programs=3).verdict == "unknown"
    wrong = vkpass.fuzz(s.centre, args, [lambda g: lock and s.add_to_sub_dropping_alpha(g)])
    assert wrong.verdict == "refuted"


def test_a_pass_that_acts_differently_in_a_new_process_is_not_trusted_there(
    gpu, tmp_path, monkeypatch
):
    own_id, mark = os.getpid(), str(tmp_path / "ran in a worker")

    def wrong_only_here(graph):
        if not (here := own_id == os.getpid()):
            os.makedirs(mark, exist_ok=True)
        (retarget(aten.relu.default, aten.abs.default) if here else s.add_to_sub)(graph)

    args = [tensor.to(gpu) for tensor in s.centre_args()]
    monkeypatch.setattr("vkpass.fuzzing.fuzzer.programs_of", lambda *_, **__: [])
    report = vkpass.fuzz(s.centre, args, [wrong_only_here])
    assert os.path.exists(mark)
    assert report.steps[0].verdict == "refuted" and report.findings[0].verdict == "unknown"


def test_a_refuted_write_by_index_is_shrunk_off_the_gpu(gpu):
    def accumulates(graph):
        for node in graph.find_nodes(op="call_function", target=aten.index_put.default):
            node.args = (*node.args[:3], True)

    args = randn(8, 16).to(gpu), torch.tensor([0, 7], device=gpu), randn(2, 16).to(gpu)
    report = vkpass.verify(lambda x, rows, new: x.index_put((rows,), new), args, [accumulates])
    assert report.verdict == "refuted" and "index_put" in program_of(report.steps[0])


@pytest.mark.gpu
def test_a_search_near_an_index_loses_no_worker():
    args = randn(4, 16).cuda(), torch.tensor([0, 2], device="cuda")
    report = vkpass.fuzz(lambda x, i: x[i].clone().sin(), args, ["cleanup"], allow_unchanged=True)
    assert report.figures["valid"] == 300 and "process-died" not in str(report)
    assert torch.ones(2, device="cuda").sum().item() == 2
