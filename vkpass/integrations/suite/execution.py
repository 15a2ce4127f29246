"""Run one case in this process."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import SkipTest

import torch

import vkpass
from vkpass.capture.calling import resolve_passes
from vkpass.compat.global_settings import settings_kept
from vkpass.compat.inductor_config import inductor_settings
from vkpass.compat.pattern_trees import examples_kept
from vkpass.integrations.importing import collection_paused
from vkpass.integrations.specs import load, load_passes, suggestion, users_code
from vkpass.integrations.suite.case import CHECKS, Case
from vkpass.results import Finding, Kind, Report, UsageError, Verdict
from vkpass.values.seeds import random_state_kept, seed_generators


@dataclass
class CheckArguments:
    """The arguments for a case's check."""

    args: tuple[Any, ...]
    options: dict[str, Any]


def run_case(case: Case) -> Report:
    """The case's report. Raises `UsageError` if the case cannot be carried out as written."""
    try:
        with _PREPARERS.get(case.check, prepared)(case) as call:
            report = getattr(vkpass, CHECKS[case.check].function)(*call.args, **call.options)
    except SkipTest as skip:
        report = Report(case.check, skipped=str(skip) or "the model function asked to be skipped")
    except (SystemExit, MemoryError) as error:  # `sys.exit(0)` in a pass is not a success.
        cause = "ran out of memory" if isinstance(error, MemoryError) else f"called exit({error})"
        died = Finding(Kind.PROCESS_DIED, cause, Verdict.CRASHED, detail=traceback.format_exc(-5))
        report = Report(case.check, findings=[died])
    report.name = case.name
    return report


@contextmanager
def prepared(case: Case) -> Iterator[CheckArguments]:
    """Build the model and the passes, and apply the case's settings inside the block."""
    check = CHECKS[case.check]
    with _under_vllm(case), vkpass.cpu_triton():
        with collection_paused():
            # The model's file comes first, as it may register the ops that a pass mentions.
            load(case.model, check.role, case.folder)
            getattr(vkpass, check.function)  # This imports the check, and Dynamo with it.
        with inductor_settings(case.inductor):
            passes = load_passes(case.passes, case.folder)
            options = _live_options(case, passes)
            function = load(case.model, check.role, case.folder)  # Make its folder current again.
            # Earlier cases must not change this one's inputs, nor this one the settings of torch.
            with settings_kept(), random_state_kept():
                seed_generators(seed := case.options.get("seed", 0) % 2**63)
                torch.manual_seed(seed)  # This also seeds a GPU that is not yet in use.
                call = _subject(function, case)
                args = (*call.args, passes) if check.takes_passes else call.args
                if given := options.get("kwargs"):
                    live = {key: _live_value(value) for key, value in given.items()}
                    options["kwargs"] = {**(call.options.get("kwargs") or {}), **live}
                if specs := options.get("state"):  # The model function may have created it.
                    options["state"] = dict(_state(specs, case))
                yield CheckArguments(args, {**call.options, **options})


@contextmanager
def _prepared_audit(case: Case) -> Iterator[CheckArguments]:
    """Torch does not keep a pattern's example inputs, so they are caught as the passes load."""
    with _under_vllm(case), vkpass.cpu_triton(), inductor_settings(case.inductor):
        with examples_kept():
            passes = case.collection or resolve_passes(load_passes(case.passes, case.folder))
        options = _live_options(case, []) | case.arguments
        if "baseline" in options:
            options["baseline"] = case.folder / options["baseline"]
        options["state"] = dict(_state(options.get("state", ()), case))
        yield CheckArguments((passes,), options)


@contextmanager
def _prepared_vllm(case: Case) -> Iterator[CheckArguments]:
    settings = dict(case.vllm or {})
    vkpass.vllm_on_cpu(settings.get("capability"))
    with inductor_settings(case.inductor):
        passes = load_passes(case.passes, case.folder)
        options = {"fusions": settings.pop("fusions", ()), "settings": settings}
        arguments = case.folder / case.model, passes
        yield CheckArguments(arguments, options | _live_options(case, passes))


_PREPARERS = {"audit": _prepared_audit, "vllm": _prepared_vllm}


def _under_vllm(case: Case) -> AbstractContextManager[Any]:
    if case.vllm is None:
        return nullcontext()
    if case.check != "ranks":
        return vkpass.vllm_context(**case.vllm)
    if others := case.vllm.keys() - {"capability"}:
        raise UsageError(f"each rank makes its own vLLM config, so {min(others)} cannot be set")
    vkpass.vllm_on_cpu(case.vllm.get("capability"))
    return nullcontext()


def _live_options(case: Case, passes: list[Any]) -> dict[str, Any]:
    handled_apart = ("present", "absent", "count", "sweep")
    options = {key: value for key, value in case.options.items() if key not in handled_apart}
    if "reproducers" in options and os.getcwd() != str(case.folder):  # An import ran `chdir`.
        options["reproducers"] = case.folder / options["reproducers"]
    if expect := [
        *map(vkpass.present, case.options.get("present", ())),
        *map(vkpass.absent, case.options.get("absent", ())),
        *(vkpass.count(**table) for table in case.options.get("count", ())),
    ]:
        options["expect"] = expect
    if isinstance(allowed := options.get("allow_unchanged"), list):  # by name, or by spec
        by_spec = dict(zip(case.passes, passes, strict=True))
        options["allow_unchanged"] = [by_spec.get(name, name) for name in allowed]
    if domains := options.get("domains"):  # TOML keys are strings, even positions.
        options["domains"] = {int(k) if k.isdecimal() else k: v for k, v in domains.items()}
    if specs := options.get("references"):
        options["references"] = {op: load(s, "reference", case.folder) for op, s in specs.items()}
    return options


def _state(specs: Iterable[str], case: Case) -> Iterator[tuple[str, Any]]:
    """Each spec names a tensor, or a list or dict of them."""
    for spec in specs:
        value = load(spec, "state", case.folder)
        if isinstance(value, Mapping | list | tuple):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{spec}[{key!r}]", member) for key, member in members)
        else:
            yield spec, value


def _subject(function: Any, case: Case) -> CheckArguments:
    """What the model function gives. `verify_ranks` calls it itself, once for each rank."""
    if case.check == "ranks":
        return CheckArguments((partial(_build, function, case),), {})
    built = _build(function, case)
    return _comparison(built, case) if CHECKS[case.check].sides else _model(built, case)


def _build(function: Any, case: Case, *rank_and_size: int) -> Any:
    is_module = isinstance(function, type) and issubclass(function, torch.nn.Module)
    if not callable(function) or is_module or isinstance(function, torch.nn.Module):
        found = "a module class" if is_module else f"a {type(function).__name__}"
        raise UsageError(f"{case.model} is {found}; name a function that returns {_wanted(case)}")
    _check_keywords(function, case, rank_and_size)
    if "device" in case.arguments:
        _check_device(case.arguments["device"])
    arguments = {key: _live_value(value) for key, value in case.arguments.items()}
    with users_code(f"{case.model} raised"):
        return function(*rank_and_size, **arguments)


def _check_keywords(function: Callable[..., Any], case: Case, args: tuple[int, ...]) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a builtin
        return
    parameters = signature.parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in case.arguments.keys() - parameters.keys():
            hint = suggestion(key, parameters, "it takes")
            raise UsageError(f"{case.model} takes no keyword {key!r}{hint}")
    try:
        signature.bind(*args, **case.arguments)
    except TypeError as error:
        job = "take (rank, world_size)" if args else "build"
        is_for_ranks = "world_size" in parameters and not args
        hint = " To check all ranks, give --world-size or the key world_size." * is_for_ranks
        raise UsageError(
            f"cannot call {case.model}: {error}. It should {job} and return {_wanted(case)}.{hint}"
        ) from None


def _check_device(device: Any) -> None:
    try:
        kind = torch.device(device).type
    except (RuntimeError, TypeError):
        raise UsageError(f"unknown device {device!r}") from None
    if kind == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"the device {device!r} was asked for, but torch sees no GPU")


def _live_value(value: Any) -> Any:
    """TOML and flags have no dtypes, so "torch.float16" stands for one."""
    if isinstance(value, str) and value.startswith("torch."):
        dtype = vars(torch).get(value.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else value
    return value


def _wanted(case: Case) -> str:
    if sides := ", ".join(CHECKS[case.check].sides):
        return f"a dict with {sides}, args, or those three as a tuple"
    return "(model, args) or (model, args, kwargs)"


def _bad_return_value(built: Any, case: Case) -> UsageError:
    found = type(built).__name__
    if isinstance(built, tuple | list):
        found = f"({', '.join(type(member).__name__ for member in built[:5])})"
    elif isinstance(built, Mapping):
        found = f"a dict with {', '.join(map(str, built)) or 'no keys'}"
    return UsageError(f"{case.model} should return {_wanted(case)}, not {found}")


def _is_model(value: Any) -> bool:
    return callable(value) or isinstance(value, torch.export.ExportedProgram)


def _model(built: Any, case: Case) -> CheckArguments:
    if not (isinstance(built, tuple | list) and len(built) in (2, 3) and _is_model(built[0])):
        raise _bad_return_value(built, case)
    return CheckArguments(tuple(built[:2]), {"kwargs": built[2]} if len(built) == 3 else {})


def _comparison(built: Any, case: Case) -> CheckArguments:
    check = CHECKS[case.check]
    keys = (*check.sides, "args")
    if isinstance(built, tuple) and len(built) == len(keys):
        built = dict(zip(keys, built, strict=True))
    if not isinstance(built, Mapping) or not built.keys() >= set(keys):
        raise _bad_return_value(built, case)
    options = {key: value for key, value in built.items() if key not in keys}
    taken = inspect.signature(getattr(vkpass, check.function)).parameters
    for key in options.keys() - taken.keys():
        hint = suggestion(str(key), taken, "it takes")
        message = f"{case.model} returns {key!r}, which {check.function} does not take{hint}"
        raise UsageError(message)
    if sweep := case.options.get("sweep"):  # the axes that it names replace the function's own
        axes = {axis: list(map(_live_value, values)) for axis, values in sweep.items()}
        own = options.get("sweep")
        options["sweep"] = {**own, **axes} if isinstance(own, Mapping) else axes
    return CheckArguments(tuple(built[key] for key in keys), options)
