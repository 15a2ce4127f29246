"""Read a suite from `vkpass.toml`, or from `[tool.vkpass]` in `pyproject.toml`."""

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from vkpass.capture.stage import STAGES
from vkpass.integrations.specs import suggestion
from vkpass.integrations.suite.case import CHECKS, DEFAULT_TIMEOUT, Case, normal_name
from vkpass.reporting.files import MIB, errors_located_at, read_text
from vkpass.results import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SUITE_FILE = "vkpass.toml"
PROJECT_FILE = "pyproject.toml"
VERSION = 1
SIZE_LIMIT = 4 * MIB
MAX_CASES = 10_000


@dataclass
class Suite:
    path: Path
    cases: list[Case]
    baseline: Path


Rule = tuple[Callable[[Any], object], str]
"""A test of a key's value, and a description of a valid value for the error message."""


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_whole(value: Any) -> bool:
    return type(value) is int and value >= 0


def _list_of(test: Callable[[Any], object]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _table_of(test: Callable[[Any], object]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, _flat(value).values()))


def _one_of(*choices: str) -> Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


_TEXT: Rule = (_is_text, "a string that is not empty")
_FLAG: Rule = (lambda v: isinstance(v, bool), "true or false")
_WHOLE: Rule = (_is_whole, "a whole number")
_COUNTING: Rule = (lambda v: _is_whole(v) and v > 0, "a positive whole number")
_POSITIVE: Rule = (lambda v: type(v) in (int, float) and v > 0, "a positive number")
_NAMES: Rule = (_list_of(_is_text), "a list of strings")
_INPUTS: Rule = (_list_of(lambda v: _is_text(v) or _is_whole(v)), "a list of names or positions")
_TABLE: Rule = (lambda v: isinstance(v, dict), "a table")
_TABLES = _list_of(_TABLE[0])
_AXES: Rule = (
    lambda v: isinstance(v, dict) and all(isinstance(axis, list) and axis for axis in v.values()),
    "a table of lists that are not empty",
)

_SUITE_KEYS: dict[str, Rule] = {
    "version": _COUNTING,
    "baseline": _TEXT,
    "timeout": _POSITIVE,
    "case": (_TABLES, "a list of tables, each headed [[case]]"),
}
_CASE_KEYS: dict[str, Rule] = {
    "name": _TEXT,
    "model": _TEXT,
    "check": _one_of(*(check for check in CHECKS if check != "fuzz")),
    "passes": _NAMES,
    "arguments": _TABLE,
    "matrix": _AXES,
    "inductor": _TABLE,
    "vllm": (lambda v: isinstance(v, bool | dict), "true, false or a table"),
    "fuzz": (lambda v: isinstance(v, dict) or _is_whole(v), "a number of programs, or a table"),
    "timeout": _POSITIVE,
    "known_failure": (_is_text, "the reason, as a string"),
}
_OPTION_KEYS: dict[str, Rule] = {
    "kwargs": _TABLE,
    "stage": _one_of(*STAGES),
    "dynamic": _FLAG,
    "backward": _FLAG,
    "exact": _FLAG,
    "weights": _FLAG,
    "require_proof": _FLAG,
    "max_error": (lambda v: type(v) is float and 0 < v < 1, "a number above 0 and below 1"),
    "seed": _WHOLE,
    "allow_unchanged": (lambda v: _FLAG[0](v) or _NAMES[0](v), "true, false or a list of names"),
    "donated": _INPUTS,
    "out_arguments": _INPUTS,
    "world_size": _COUNTING,
    "replicated": _INPUTS,
    "per_rank": _INPUTS,
    "domains": (_table_of(lambda v: isinstance(v, list)), "a table of [lowest, highest]"),
    "stateful": _NAMES,
    "state": (_NAMES[0], 'a list of "file.py:name"'),
    "references": (_table_of(_is_text), 'a table of "file.py:name" by op'),
    "waive": (_table_of(_is_text), 'a table of reasons, such as { strides = "why" }'),
    "present": _NAMES,
    "absent": _NAMES,
    "count": (_TABLES, 'a list of tables, such as [{ op = "aten.mm", after = 1 }]'),
    "sweep": _AXES,
    "only": _NAMES,
    "programs": _WHOLE,
    "seconds": _POSITIVE,
    "baseline": _TEXT,
}
_COUNT_KEYS: dict[str, Rule] = {
    "op": _TEXT,
    "before": _WHOLE,
    "after": _WHOLE,
    "delta": (lambda v: type(v) is int, "an integer"),
    "wrapped": _FLAG,
}
_FUZZ_KEYS: dict[str, Rule] = {
    "programs": _COUNTING,
    "seconds": _POSITIVE,
}


def find_suite(place: Path | None) -> Path:
    """The suite file at or in `place`. By default, search the working directory and its parents."""
    if place is not None and not place.is_dir():
        return place
    here = place or Path.cwd()
    for folder in [here] if place else [here, *here.parents]:
        if (folder / SUITE_FILE).exists():
            return folder / SUITE_FILE
        if (folder / PROJECT_FILE).exists():
            return folder / PROJECT_FILE
    raise UsageError(f"no {SUITE_FILE}, nor a {PROJECT_FILE} with [tool.vkpass], in {here}")


def read_suite(path: Path) -> Suite:
    text = read_text(path, SIZE_LIMIT).replace("\r", "\n")
    with errors_located_at(path):
        table = _suite_table(text, path)
        version = table.get("version")
        if (
            _is_whole(version) and table["version"] > VERSION
        ):  # A newer version may have other keys.
            raise UsageError(f"format version {version} is newer than {VERSION}; upgrade vkpass")
        _check_keys(table, _SUITE_KEYS)
        folder = path.absolute().parent
        cases = _cases(table, folder)
    stem = "vkpass" if path.name == PROJECT_FILE else path.stem
    return Suite(path, cases, path.parent / table.get("baseline", f"{stem}-baseline.json"))


def select(cases: list[Case], patterns: tuple[str, ...]) -> list[Case]:
    """The cases whose name contains a pattern or matches it as a glob. No patterns select all."""

    def matches(case: Case, pattern: str) -> bool:
        pattern = normal_name(pattern)
        return pattern in case.name or fnmatchcase(case.name, pattern)

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            hint = suggestion(pattern, (case.name for case in cases), "the cases are")
            raise UsageError(f"no case matches {pattern!r}{hint}")
    return [c for c in cases if not patterns or any(matches(c, p) for p in patterns)]


def _suite_table(text: str, path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        if "(at end of document)" in str(error):
            raise UsageError(f"truncated TOML: {error}") from None
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        raise UsageError(f"not valid TOML: {error}: {line!r:.100}") from None
    tools = document.get("tool")
    if isinstance(tools, dict) and isinstance(tools.get("vkpass"), dict):
        if "case" in document:
            raise UsageError("[[case]] would be ignored here; write [[tool.vkpass.case]]")
        return tools["vkpass"]
    if path.name == PROJECT_FILE:
        raise UsageError(f"no [[tool.vkpass.case]]; add one, or write a {SUITE_FILE}")
    return document


def _check_keys(table: Mapping[str, Any], rules: Mapping[str, Rule], *required: str) -> None:
    for key, value in table.items():
        if key not in rules:
            raise UsageError(f"unknown key {key!r}{suggestion(key, rules, 'the keys are')}")
        is_valid, wanted = rules[key]
        if not is_valid(value):
            raise UsageError(f"{key} should be {wanted}, not {value!r:.80}")
    for key in required:
        if key not in table:
            raise UsageError(f"the key {key!r} is missing")


def _cases(suite: dict[str, Any], folder: Path) -> list[Case]:
    tables = suite.get("case")
    if not tables:
        raise UsageError("the suite has no [[case]]")
    cases: dict[str, Case] = {}
    names = set()
    for number, table in enumerate(tables, 1):
        with errors_located_at(f"case {table.get('name') or number!r}"):
            case = _case(table, folder, suite.get("timeout", DEFAULT_TIMEOUT))
            matrix = table.get("matrix", {})
            size = math.prod(map(len, matrix.values())) * (2 if table.get("fuzz") else 1)
            if len(cases) + size > MAX_CASES:
                raise UsageError(f"the suite has more than the limit of {MAX_CASES:,} cases")
            members = list(_expand(case, matrix, _fuzz_budget(table)))
        for member in members:
            if member.name in cases or case.name in names:
                name = case.name if case.name in names else member.name
                raise UsageError(f"duplicate case name {name!r}")
            cases[member.name] = member
        names.add(case.name)
    under_vllm = (c.vllm or {} for c in cases.values() if c.vllm is not None or c.check == "vllm")
    if len({str(settings.get("capability")) for settings in under_vllm}) > 1:
        raise UsageError("all cases under vLLM need the same capability, as they share processes")
    for case in cases.values():
        with errors_located_at(f"case {case.name!r}"):
            case.check_specs()
    return list(cases.values())


def _case(table: dict[str, Any], folder: Path, timeout: float) -> Case:
    kind = table.get("check", "ranks" if "world_size" in table else "verify")
    _check_keys(table, {**_CASE_KEYS, **_OPTION_KEYS}, "name", *["model"] * (kind != "audit"))
    check = CHECKS[kind]
    for key in table:
        needs_passes = key in ("passes", "fuzz") and not check.takes_passes
        needs_model = key in ("model", "arguments", "matrix", "fuzz") and not check.role
        needs_model |= key in ("arguments", "matrix", "fuzz") and kind == "vllm"
        if needs_passes or needs_model or (key in _OPTION_KEYS and key not in check.options):
            raise UsageError(f"{key} does not apply to check = {kind!r}")
    if kind == "ranks" and table.get("fuzz"):
        raise UsageError("fuzz cannot go with world_size, since it searches on one rank")
    if "max_error" in table and table.get("fuzz"):
        raise UsageError("fuzz cannot go with max_error, since another program has another error")
    if check.takes_passes and kind != "vllm" and not table.get("passes"):
        raise UsageError('it lists no passes; add passes = ["file.py:name"], or a check')
    if twice := table.get("arguments", {}).keys() & table.get("matrix", {}).keys():
        raise UsageError(f"{min(twice)} is in both arguments and matrix")
    for expectation in table.get("count", ()):
        with errors_located_at("count"):
            _check_keys(expectation, _COUNT_KEYS, "op")
    options = {key: value for key, value in table.items() if key in _OPTION_KEYS}
    options.update({key: _flat(table[key]) for key in ("domains", "references") if key in table})
    vllm = table.get("vllm", False)
    return Case(
        name=normal_name(table["name"]),
        group=normal_name(table["name"]),
        model=table.get("model", ""),
        folder=folder,
        check=kind,
        passes=tuple(table.get("passes", ())),
        options=options,
        arguments=table.get("arguments", {}),
        inductor=table.get("inductor", {}),
        vllm={True: {}, False: None}[vllm] if isinstance(vllm, bool) else vllm,
        timeout=table.get("timeout", timeout),
        known_failure=table.get("known_failure"),
    )


def _fuzz_budget(table: dict[str, Any]) -> dict[str, Any] | None:
    if "fuzz" not in table or table["fuzz"] == 0:
        return None
    budget = table["fuzz"] if isinstance(table["fuzz"], dict) else {"programs": table["fuzz"]}
    with errors_located_at("fuzz"):
        _check_keys(budget, _FUZZ_KEYS)
    return budget


def _expand(
    case: Case, matrix: dict[str, list[Any]], budget: dict[str, Any] | None
) -> Iterator[Case]:
    """Yield a case for each point of the matrix. With a `budget`, add a fuzzing case for each."""
    axes = sorted(matrix)  # so that reordering the table renames nothing
    for values in itertools.product(*(matrix[axis] for axis in axes)):
        point = dict(zip(axes, values, strict=True))
        label = ",".join(f"{axis}={value}" for axis, value in point.items())
        name = normal_name(f"{case.name}[{label}]") if label else case.name
        member = replace(case, name=name, arguments={**case.arguments, **point})
        yield member
        if budget is not None:
            yield replace(
                member,
                name=f"{name}[fuzz]",
                check="fuzz",
                options={**case.options, **budget},
                timeout=case.timeout + budget.get("seconds", 0),
            )


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads the bare key `norm.weight` as a table in a table. Undo that."""
    flat = {}
    for key, value in table.items():
        nested = isinstance(value, dict) and value
        flat.update(_flat(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat
