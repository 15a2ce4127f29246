import functools
import importlib
import sys

import pytest

import vkpass
from vkpass.guards.drift import SourceDrift

UPSTREAM = """
import torch
import triton
import triton.language as tl

SHIFT = tl.constexpr(3)

@triton.jit
def helper(x):
    return x * 2 + SHIFT

@triton.autotune([triton.Config({"TILE": 16})], key=[])
@triton.heuristics({"EVEN": lambda args: True})
@triton.jit
def kernel(X, TILE: tl.constexpr, EVEN: tl.constexpr):
    tl.store(X, tl.sum(helper(tl.load(X + tl.arange(0, TILE)))))

def launch(x):
    kernel[(1,)](x)

@torch.no_grad()
def norm(x, eps=1e-6):
    return x / (x.norm() + eps)

@torch.library.custom_op("drift_test::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * 5

@torch.library.triton_op("drift_test::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 11

class Layer:
    def forward(self, x):
# at the margin
        return x - 7
"""
NAMES = ["helper", "kernel", "launch", "norm", "scale", "shift", "Layer", "Layer.forward"]


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Install a version of the module `upstream`."""

    def install(source):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        (folder / "upstream.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        sys.modules.pop("upstream", None)
        return importlib.import_module("upstream")

    yield install
    sys.modules.pop("upstream", None)


@pytest.fixture
def pins(release):
    release(UPSTREAM)
    return vkpass.pin_source([f"upstream:{name}" for name in NAMES])


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("eps=1e-6", "eps=1e-5", ["norm"]),
        ("x * 2", "x * 4", ["helper", "kernel", "launch"]),
        ("constexpr(3)", "constexpr(4)", ["helper", "kernel", "launch"]),
        ('"TILE": 16', '"TILE": 32', ["kernel", "launch"]),
        ("x * 5", "x * 6", ["scale"]),
        ("x + 11", "x + 12", ["shift"]),
        ("x - 7", "x - 8", ["Layer", "Layer.forward"]),
        ("def norm", "def normalise", ["norm"]),
    ],
)
def test_a_change_raises_with_the_names_that_it_affects(release, pins, old, new, changed):
    release(UPSTREAM.replace(old, new))
    with pytest.raises(SourceDrift) as raised:
        vkpass.pin_source(pins)
    assert raised.value.names == [f"upstream:{name}" for name in changed]
    assert all(name in str(raised.value) for name in raised.value.names)


def test_comments_layout_and_position_are_not_changes(release, pins):
    release("# moved down\n" + UPSTREAM.replace("return x * 5", "return (x *\n 5)  # five"))
    assert vkpass.pin_source(pins) == pins


def test_objects_pin_like_their_names(release, pins):
    module = release(UPSTREAM)
    objects = [module.kernel, module.norm, module.scale, module.shift, module.Layer().forward]
    assert vkpass.pin_source(objects).items() < pins.items()


def test_a_monkeypatch_is_a_change(pins):
    module = sys.modules["upstream"]
    original = module.norm
    module.norm = functools.wraps(original)(lambda x: original(x) + 1)
    with pytest.raises(SourceDrift, match="upstream:norm"):
        vkpass.pin_source(pins)


def stored_example(x, *, eps=1e-6):
    return f"{x!r:>4}" if eps else [x[0, 1:], None]


def test_a_digest_is_the_same_in_every_release_and_python():
    assert list(vkpass.pin_source(stored_example).values()) == ["v1:258aa1d7ae1013c4"]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([], "no functions"),
        (len, "cannot read the source of builtins:len"),
        ([3], "cannot pin 3"),
        ("json:nothing", "cannot find json:nothing"),
        ({"json:dumps": "todo"}, "its source now has 'v1:"),
    ],
)
def test_what_cannot_be_pinned_is_an_error(functions, message):
    with pytest.raises(vkpass.UsageError, match=message):
        vkpass.pin_source(functions)
