"""Write files atomically, and read them with a clear error for each kind of damage."""

import json
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from vkpass.results import UsageError

StrPath = str | os.PathLike[str]

MIB = 2**20

_CONFLICT_MARKER = re.compile(r"^(?:<{7}|>{7}|\|{7})(?: |$)|^={7}$", re.MULTILINE)


def write_atomically(path: StrPath, text: str) -> None:
    """Replace `path` in one step, creating its folder. A failed write leaves the old file."""
    data = text.encode("utf-8", "backslashreplace")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # a pipe or a device must not be replaced
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def _replace(target: Path, data: bytes) -> None:
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".vkpass-{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        if temporary.exists():
            temporary.unlink()


def read_text(path: StrPath, limit: int) -> str:
    """The text of a file of at most `limit` bytes, with no byte-order mark and LF line ends."""
    too_large = UsageError(f"{path}: larger than the limit of {_size(limit)}")
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise too_large
            data = file.read(limit + 1)  # a pipe has no size to look at
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    if len(data) > limit:
        raise too_large
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        cause = f"{error.reason} at byte {error.start}"
        raise UsageError(f"{path}: not {error.encoding.upper()} text ({cause})") from None
    if marker := _CONFLICT_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise UsageError(f"{path}: line {line} is a merge-conflict marker; finish the merge first")
    return text


def read_json(path: StrPath, limit: int) -> Any:
    """The value in a JSON file. A repeated key and a bare NaN are errors."""
    text = read_text(path, limit).rstrip()
    with errors_located_at(path):
        if not text:
            raise UsageError("the file is empty")
        try:
            return json.loads(text, object_pairs_hook=_unique, parse_constant=_refuse_constant)
        except json.JSONDecodeError as error:
            # A truncated file fails at its end, perhaps inside a word, number or escape.
            cut = error.msg.startswith("Unterminated") or re.fullmatch(
                r"[\w.+\\-]*", text[error.pos :]
            )
            cause = "truncated JSON" if cut and text[0] in "[{" else "not valid JSON"
            raise UsageError(f"{cause} ({error})") from None
        except ValueError as error:  # one of the hooks, or an integer of thousands of digits
            raise UsageError(f"not valid JSON ({error})") from None


@contextmanager
def errors_located_at(path: StrPath) -> Iterator[None]:
    """Prefix each `UsageError` that the block raises with `path`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except RecursionError:
        raise UsageError(f"{path}: nested too deeply") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r}")
    return merged


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON value")


def _size(count: int) -> str:
    return f"{count // MIB} MiB" if count % MIB == 0 else f"{count:,} bytes"
