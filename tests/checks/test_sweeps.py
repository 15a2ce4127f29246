import json
import unittest

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vkpass
from vkpass.checks.compare.sweeps import points

A, B = torch.arange(6.0).view(2, 3), torch.ones(4, dtype=torch.bfloat16)


def test_boundary_sizes_are_1_to_96_and_around_each_power_of_two():
    around = [
        size + step for size in (128, 256, 512, 1024, 2048, 4096, 8192) for step in (-1, 0, 1)
    ]
    assert vkpass.boundary_sizes() == [*range(1, 97), *around]
    assert vkpass.boundary_sizes(20, dense=0) == [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float8_e4m3fn, torch.bool])
def test_strided_rows_keep_their_values_in_a_wider_buffer(dtype, device):
    packed = A.to(device, dtype)
    rows = vkpass.strided_rows(packed, padding=5)
    assert rows.stride() == (8, 1)
    assert torch.equal(rows.float(), packed.float())


def test_a_reader_that_assumes_packed_rows_meets_nan():
    assert vkpass.strided_rows(A).as_strided((2, 3), (3, 1))[1].isnan().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vkpass.boundary_sizes(0), "limit should be an integer of at least 1"),
        (lambda: vkpass.strided_rows(B), r"rows and columns, not shape \(4,\)"),
        (lambda: vkpass.strided_rows(A, padding=0), "padding"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(vkpass.UsageError, match=message):
        call()


def test_points_come_smallest_first_and_options_keep_their_order():
    grid = points({"rows": np.array([8, 1]), "shape": [(4, 4), (2,)], "fast": [True, False]})
    assert [tuple(point.values()) for point in grid[::2]] == [
        (1, (2,), True),
        (1, (4, 4), True),
        (8, (2,), True),
        (8, (4, 4), True),
    ]


@pytest.fixture
def sharded(tmp_path):
    save_file({"a": A}, tmp_path / "one.safetensors")
    save_file({"b": B}, tmp_path / "two.safetensors")
    shards = {"a": "one.safetensors", "b": "two.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return tmp_path


@pytest.mark.parametrize("name", ["", "model.safetensors.index.json"])
def test_a_sharded_checkpoint_loads_in_the_order_asked_for(sharded, name, device):
    b, a = vkpass.checkpoint_weights(sharded / name, ["b", "a"], device=device).values()
    assert torch.equal(a, A.to(device)) and torch.equal(b, B.to(device))


def test_one_file_or_a_folder_without_an_index_loads(sharded):
    (sharded / "model.safetensors.index.json").unlink()
    assert list(vkpass.checkpoint_weights(str(sharded / "two.safetensors"))) == ["b"]
    assert list(vkpass.checkpoint_weights(sharded)) == ["a", "b"]


def test_only_the_shards_that_are_needed_are_read(sharded):
    (sharded / "two.safetensors").unlink()
    assert list(vkpass.checkpoint_weights(sharded, "a")) == ["a"]


def test_a_missing_checkpoint_is_a_skip(tmp_path):
    for path in (None, tmp_path, tmp_path / "absent"):
        with pytest.raises(unittest.SkipTest, match="checkpoint"):
            vkpass.checkpoint_weights(path)


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("two.safetensors", None, "incomplete: its shard .*two.safetensors is missing"),
        ("two.safetensors", "", "cannot read .*two.safetensors"),
        ("two.safetensors", "not a checkpoint at all", "cannot read .*two.safetensors"),
        ("two.safetensors", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (INDEX, '{"weight_map": ', "cannot read the checkpoint index"),
        (INDEX, "[]", 'lacks a "weight_map"'),
        (INDEX, '{"weight_map": {"b": "../two.safetensors"}}', "outside its folder"),
        (INDEX, '{"weight_map": {"b": "one.safetensors"}}', "cannot read .*one.safetensors.* b"),
        (INDEX, '{"weight_map": {"bias": "one.safetensors"}}', "no tensor 'b'.* nearest are bias"),
    ],
)
def test_a_broken_checkpoint_is_an_error_and_not_a_skip(sharded, file, content, message):
    (sharded / file).unlink()
    if content is not None:
        (sharded / file).write_text(content)
    with pytest.raises(vkpass.UsageError, match=message):
        vkpass.checkpoint_weights(sharded, "b")
