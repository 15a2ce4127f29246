"""Reads Triton's IR (TTIR) from MLIR's generic form, which has one grammar for all ops."""

import itertools
import linecache
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

Value = int
"""A value's number, which is unique in its module. They start at 1."""


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    element: str
    """Such as "i32", "bf16", "ptr" or "tensordesc". Integer types have no sign: ops have."""
    inner: "Type | None" = None

    @property
    def target(self) -> "Type":
        """What a pointer or a descriptor points to."""
        assert self.inner is not None
        return self.inner


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{Path(self.file).name}:{self.number}: {code}"


@dataclass(eq=False)
class Op:
    name: str
    results: list[Any]
    operands: list[Any]
    """Like `results`, these are `Value`s once the whole text is read."""
    successors: list[str]
    attribute_text: str = ""
    operand_types: tuple[Type, ...] = ()
    result_types: tuple[Type, ...] = ()
    line: Line | None = None
    regions: list["Region"] = field(default_factory=list)

    @cached_property
    def attributes(self) -> dict[str, str]:
        return dict(_ATTRIBUTE.findall(self.attribute_text))

    @property
    def type(self) -> Type:
        return self.result_types[0]

    def number(self, name: str) -> int:
        """An integer attribute. Enumerations are integers too."""
        return int(self.attributes[name].partition(" ")[0])

    def numbers(self, name: str) -> list[int]:
        listed = self.attributes.get(name, "").partition(":")[2]
        return [int(number) for number in re.findall(r"\d+", listed)]

    def text(self, name: str) -> str:
        return _unescaped(self.attributes[name].removeprefix("@").strip('"'))

    def flag(self, name: str) -> bool:
        return self.attributes.get(name, "false") != "false"

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            for block in region.values():
                for op in block.ops:
                    yield from op.walk()


@dataclass(eq=False)
class Block:
    arguments: list[Any] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


Region = dict[str, Block]
"""Blocks by label, with the entry first."""

_STRING = r'"(?:[^"\\]|\\.)*"'
_NAME = r"%[\w.$#-]+"
_ATTRIBUTE = re.compile(rf"([\w.]+)(?: = (@?{_STRING}|array<[^>]*>|[^,}}]+))?")
_HEAD = re.compile(rf'(?:({_NAME})(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_TAIL = re.compile(r"(.*) : \((.*?)\) -> \(?(.*?)\)? loc\((.*)\)")
_ARGUMENT = re.compile(rf"({_NAME}): (.*?) loc\(")
_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_PLACE = re.compile(rf"(#loc\d*)|({_STRING}):(\d+)")
_TYPE = re.compile(r"(?:tensor<)?((?:\d+x)*)(?:!tt\.(\w+)<(.*)|([a-z]\w*).*)")


def read_functions(text: str) -> dict[str, Op]:
    """The functions of a module by name, with the kernel first. Raises `ValueError` on bad text."""
    aliases = dict(_ALIAS.findall(text))

    @cache
    def line_of(location: str) -> Line | None:
        if not (found := _PLACE.search(location)):
            return None
        alias, file, number = found.groups()
        return line_of(aliases[alias]) if alias else Line(_unescaped(file[1:-1]), int(number))

    def finish(op: Op, tail: str) -> None:
        attributes, operands, results, location = _parts(_TAIL, tail)
        op.attribute_text += attributes
        op.operand_types, op.result_types = _types(operands), _types(results)
        op.line = line_of(location)

    open_ops = [root := Op("", [], [], [], regions=[{}])]
    for line in map(str.strip, text.splitlines()):
        region = open_ops[-1].regions[-1]
        if not line or line.startswith("#"):
            continue
        if line.startswith("^"):
            arguments = _ARGUMENT.findall(line)
            block = Block([name for name, _ in arguments], [_type(kind) for _, kind in arguments])
            region[re.split(r"[(:]", line)[0]] = block
        elif line == "}, {":
            open_ops[-1].regions.append({})
        elif line.startswith("})"):
            finish(open_ops.pop(), line[2:])
        else:
            op, rest = _begin(line)
            if not region:
                region["^bb0"] = Block()
            next(reversed(region.values())).ops.append(op)
            if rest.endswith("({"):
                op.attribute_text, op.regions = rest[:-2], [{}]
                open_ops.append(op)
            else:
                finish(op, rest)
    _number_values(root.regions[0], ChainMap(), itertools.count(1))
    return {op.text("sym_name"): op for op in root.walk() if op.name == "tt.func"}


def _begin(line: str) -> tuple[Op, str]:
    result, count, name, operands, successors, rest = _parts(_HEAD, line)
    results = [f"{result}#{i}" for i in range(int(count))] if count else re.findall(_NAME, result)
    return Op(name, results, re.findall(_NAME, operands), re.findall(r"\^\w+", successors)), rest


def _parts(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError(f"unexpected text {text[:200]!r}")
    return match.groups("")


def _number_values(region: Region, outer: ChainMap[str, Value], numbers: Iterator[int]) -> None:
    """Replace names, which sibling regions reuse, by numbers. Drop blocks that nothing reaches."""
    reached = list(region)[:1]
    for label in reached:
        reached += {to for op in region[label].ops[-1:] for to in op.successors} - {*reached}
    for label in region.keys() - reached:
        del region[label]
    scope = outer.new_child()
    for block in region.values():
        for names in (block.arguments, *(op.results for op in block.ops)):
            for position, name in enumerate(names):
                names[position] = scope[name] = next(numbers)
    for op in (op for block in region.values() for op in block.ops):
        op.operands = [scope[name] for name in op.operands]
        for inner in op.regions:
            _number_values(inner, scope, numbers)


@cache
def _types(listed: str) -> tuple[Type, ...]:
    # A comma inside angle brackets, as in a pointer's address space, does not end a type.
    texts: list[str] = []
    for piece in listed.split(", ") if listed else ():
        if not texts or texts[-1].count("<") == texts[-1].count(">"):
            texts.append(piece)
        else:
            texts[-1] += f", {piece}"
    return tuple(map(_type, texts))


def _type(text: str) -> Type:
    sizes, kind, inner, element = _parts(_TYPE, text)
    shape = tuple(int(size) for size in sizes.split("x")[:-1])
    return Type(shape, kind, _type(inner)) if kind else Type(shape, element)


def _unescaped(text: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else b"\\"

    return re.sub(rb"\\(?:([0-9A-F]{2})|\\)", byte, text.encode()).decode(errors="replace")
