"""Dataclasses to and from JSON values, checked against their annotations."""

import dataclasses
import types
from enum import Enum
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from vkpass.results.errors import UsageError

T = TypeVar("T")

LIVE = {"live": True}
"""Marks a field that is not written to JSON."""

SPARSE = {"sparse": True}
"""Marks a field that is left out while it has its default, so that older files stay as they are."""


@cache
def stored_fields(cls: type) -> dict[str, Any]:
    """The name and type of each field that is written out."""
    hints = get_type_hints(cls)
    return {f.name: hints[f.name] for f in dataclasses.fields(cls) if not f.metadata.get("live")}


def to_plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        cls: type = type(value)
        sparse = (f for f in dataclasses.fields(cls) if f.metadata.get("sparse"))
        absent = {f.name for f in sparse if getattr(value, f.name) == f.default}
        names = (name for name in stored_fields(cls) if name not in absent)
        return {name: to_plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    return value


def from_plain(hint: type[T], value: Any, path: str) -> T:
    """Build a `hint` from JSON values. Unknown keys are ignored; `path` locates an error."""
    return _build(hint, value, path)


def _build(hint: Any, value: Any, path: str) -> Any:
    origin, members = get_origin(hint), get_args(hint)
    if origin is types.UnionType:  # only ever `X | None`
        return None if value is None else _build(members[0], value, path)
    if origin is list:
        items = enumerate(_expect(list, value, path))
        return [_build(members[0], item, f"{path}[{index}]") for index, item in items]
    if origin is dict:
        pairs = _expect(dict, value, path).items()
        return {key: _build(members[1], item, f"{path}.{key}") for key, item in pairs}
    if dataclasses.is_dataclass(hint):
        cls: Any = hint
        given = _expect(dict, value, path)
        fields = {
            name: _build(member, given[name], f"{path}.{name}")
            for name, member in stored_fields(cls).items()
            if name in given
        }
        for field in dataclasses.fields(cls):
            optional = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
            if field.name not in fields and not optional:
                raise UsageError(f"{path} is incomplete: the key {field.name!r} is missing")
        return cls(**fields)
    if issubclass(hint, Enum):
        try:
            return hint(value)
        except ValueError:
            raise UsageError(f"{path} has the unknown value {value!r}") from None
    return float(value) if hint is float and type(value) is int else _expect(hint, value, path)


def _expect(kind: type, value: Any, path: str) -> Any:
    if not isinstance(value, kind):
        article = "an" if kind is int else "a"
        raise UsageError(f"{path} should be {article} {kind.__name__}, not {type(value).__name__}")
    return value


def check_format(data: Any, name: str, newest: int) -> int:
    """The format version of a stored document, which must be one that this release reads."""
    if not isinstance(data, dict) or data.get("format") != name:
        raise UsageError(f'not a {name} file: it lacks "format": "{name}"')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise UsageError(f"the format version should be a positive integer, not {version!r}")
    if version > newest:
        raise UsageError(f"format version {version} is newer than {newest}; upgrade vkpass")
    return version
