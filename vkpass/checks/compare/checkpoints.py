"""Real weights from a safetensors checkpoint, single or sharded."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import SkipTest

import torch

from vkpass.results import UsageError, VkpassError, brief

_LFS_POINTER = b"version https://git-lfs"


class MissingCheckpoint(VkpassError, SkipTest):
    """The checkpoint is not on this machine. Test runners show this as a skip."""


def checkpoint_weights(
    path: str | os.PathLike[str] | None,
    names: str | Iterable[str] | None = None,
    *,
    device: str | torch.device = "cpu",
) -> dict[str, torch.Tensor]:
    """The named tensors of a checkpoint, or all of them. Only the shards that hold them are read.

    `path` is a .safetensors file, the JSON index of its shards, or the folder that holds either.
    A checkpoint that is absent, or a `path` of None, skips the test; a broken one is an error.
    """
    if path is None or path == "":
        raise MissingCheckpoint("no checkpoint was given")
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"the checkpoint should be a path, not {path!r}")
    shard_of = _shards_by_name(Path(path).expanduser())
    wanted = list(shard_of) if names is None else [names] if isinstance(names, str) else list(names)
    for name in wanted:
        if name not in shard_of:
            nearest = difflib.get_close_matches(str(name), shard_of, cutoff=0)
            raise UsageError(f"{path} has no tensor {name!r}; the nearest are {', '.join(nearest)}")
    loaded: dict[str, torch.Tensor] = {}
    for shard in dict.fromkeys(shard_of[name] for name in wanted):
        with _opened(shard) as file:
            loaded |= {name: file.get_tensor(name) for name in wanted if shard_of[name] == shard}
    return {name: loaded[name].to(device) for name in wanted}


def _shards_by_name(path: Path) -> dict[str, Path]:
    """The file that holds each tensor."""
    if not path.exists():
        raise MissingCheckpoint(f"the checkpoint {path} does not exist")
    files = [path]
    if path.is_dir():
        files = sorted(path.glob("*.safetensors.index.json")) or sorted(path.glob("*.safetensors"))
    if not files:
        raise MissingCheckpoint(f"there is no safetensors checkpoint in {path}")
    shard_of: dict[str, Path] = {}
    for file in files:
        listed = _indexed(file) if file.suffix == ".json" else _stored(file)
        if twice := listed.keys() & shard_of.keys():
            raise UsageError(
                f"{min(twice)!r} is in both {shard_of[min(twice)].name} and {file.name}; "
                f"give the path of one file in {path}"
            )
        shard_of |= listed
    if not shard_of:
        raise UsageError(f"the checkpoint {path} holds no tensors")
    return shard_of


def _stored(shard: Path) -> dict[str, Path]:
    with _opened(shard) as file:
        return dict.fromkeys(file.keys(), shard)


def _indexed(index: Path) -> dict[str, Path]:
    try:
        content = json.loads(index.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the checkpoint index {index}: {brief(error)}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
        raise UsageError(f'{index} lacks a "weight_map" from tensor names to file names')
    for shard in set(shards.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise UsageError(f"{index} names a shard outside its folder: {shard}")
    return {name: index.parent / shard for name, shard in shards.items()}


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError:
        raise UsageError("reading a checkpoint needs: pip install safetensors") from None
    if not shard.is_file():
        raise UsageError(f"the checkpoint is incomplete: its shard {shard} is missing")
    try:
        with shard.open("rb") as raw:
            if raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UsageError(f"{shard} is a Git LFS pointer; fetch it with `git lfs pull`")
        with safetensors.safe_open(shard, framework="pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise UsageError(f"cannot read {shard} as a safetensors file: {brief(error)}") from None
