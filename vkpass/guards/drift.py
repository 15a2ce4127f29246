"""A guard that raises when the upstream code behind a replacement has changed."""

import ast
import functools
import hashlib
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vkpass.compat.custom_ops import body_of_custom_op
from vkpass.results import UsageError, VkpassError, brief

_FORMAT = "v1"
_DIGEST = re.compile(rf"{_FORMAT}:[0-9a-f]{{16}}")

# Decorators and helpers from these libraries are left out of a digest, as a version pins them.
_LIBRARIES = frozenset({"torch", "triton", *sys.stdlib_module_names})


class SourceDrift(VkpassError, RuntimeError):
    """Pinned functions have changed. `names` lists them."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


def pin_source(functions: Mapping[Any, str] | Iterable[Any] | Any) -> dict[str, str]:
    """Return the digest of each function's source. Given those digests, raise if one has changed.

    A function is given as itself or as "package.module:name". It may also be a Triton kernel, a
    custom op, a method or a class. The kernels that it refers to count as part of its source.
    """
    if not functions and not callable(functions):
        raise UsageError("pin_source was given no functions, so it would guard nothing")
    if isinstance(functions, Mapping):
        return _checked(functions)
    several = isinstance(functions, Iterable) and not isinstance(functions, str)
    pins: dict[str, str] = {}
    for target in functions if several else [functions]:
        name, digest = _name(target), _digest(target)
        if pins.setdefault(name, digest) != digest:
            raise UsageError(f"two different functions are both called {name}")
    return pins


def _checked(pins: Mapping[Any, str]) -> dict[str, str]:
    changes = {}
    for target, pinned in pins.items():
        name = _name(target)
        if not isinstance(pinned, str) or not _DIGEST.fullmatch(pinned):
            raise UsageError(
                f"the pin of {name} is {pinned!r}, which is not a digest of this vkpass; "
                f"its source now has {_digest(target)!r}"
            )
        try:
            if (digest := _digest(target)) != pinned:
                changes[name] = f"pinned at {pinned}, now {digest}"
        except UsageError as error:
            changes[name] = str(error)
    if changes:
        lines = "".join(f"\n  {name}: {change}" for name, change in changes.items())
        raise SourceDrift(
            f"pinned source has changed; verify the replacement again, then renew the pins:{lines}",
            changes,
        )
    return {_name(target): pinned for target, pinned in pins.items()}


def _name(target: Any) -> str:
    if isinstance(target, str):
        return target
    *_, innermost = _layers(target)
    if not hasattr(innermost, "__qualname__"):
        raise UsageError(f"cannot pin {target!r}: it is not a function, a class or a kernel")
    return f"{innermost.__module__}:{innermost.__qualname__}"


def _digest(target: Any) -> str:
    name = _name(target)
    if isinstance(target, str):
        try:
            target = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"cannot find {name} ({brief(error)})") from None
    try:
        source = "\n".join(_sources(target, seen=set()))
    except (OSError, TypeError, ValueError, SyntaxError) as error:
        raise UsageError(f"cannot read the source of {name} ({brief(error)})") from None
    return f"{_FORMAT}:{hashlib.sha256(source.encode()).hexdigest()[:16]}"


def _layers(target: Any) -> Iterator[Any]:
    """`target`, then what it wraps, down to the function itself."""
    while target is not None:
        yield target
        target = _wrapped_by(target)


def _wrapped_by(wrapper: Any) -> Any:
    if _is_kernel(wrapper):
        return wrapper.fn
    if inspect.ismethod(wrapper):
        return wrapper.__func__
    if isinstance(wrapper, functools.partial | functools.cached_property):
        return wrapper.func
    if isinstance(wrapper, property):
        return wrapper.fget
    return body_of_custom_op(wrapper) or getattr(wrapper, "__wrapped__", None)


def _is_from_triton(value: Any) -> bool:
    return any(cls.__module__.startswith("triton.") for cls in type(value).__mro__)


def _is_kernel(value: Any) -> bool:
    """A jit function, or an autotuner or heuristics around one."""
    return _is_from_triton(value) and hasattr(value, "fn")


def _is_library_code(function: Any) -> bool:
    # `functools.wraps` copies `__module__`, but a function's globals tell where it was written.
    return function.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES


def _sources(target: Any, seen: set[int]) -> Iterator[str]:
    """The code of a function, of the wrappers around it, and of the kernels that they refer to."""
    *wrappers, innermost = _layers(target)
    own = [layer for layer in wrappers if inspect.isfunction(layer) and not _is_library_code(layer)]
    for layer in (*own, innermost):
        if id(layer) in seen:
            continue
        seen.add(id(layer))
        tree = _parse(inspect.getsource(getattr(layer, "__code__", layer)))
        yield _canonical(tree)
        for value in _named_in(tree, layer):
            if _is_kernel(value):
                *_, body = _layers(value)
                if not _is_library_code(body):
                    yield from _sources(value, seen)
            elif _is_from_triton(value) and type(value).__name__ == "constexpr":
                yield repr(value.value)


def _parse(source: str) -> ast.stmt:
    if not source[:1].isspace():
        return ast.parse(source).body[0]
    # `textwrap.dedent` fails on a method that holds an unindented comment or string.
    block: Any = ast.parse(f"if True:\n{source}").body[0]
    return block.body[0]


def _named_in(tree: ast.AST, owner: Any) -> Iterator[Any]:
    """The globals, closure variables and module attributes that the code refers to."""
    if inspect.isfunction(owner):
        scope = {**owner.__globals__, **inspect.getclosurevars(owner).nonlocals}
    else:
        scope = vars(inspect.getmodule(owner))

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute) and inspect.ismodule(module := resolve(node.value)):
            return vars(module).get(node.attr)
        return scope.get(node.id) if isinstance(node, ast.Name) else None

    return map(resolve, ast.walk(tree))


def _canonical(node: Any) -> str:
    """The syntax tree as text. Unlike `ast.dump`, this is the same on every Python version."""
    if isinstance(node, list):
        return f"[{','.join(map(_canonical, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = sorted((k, v) for k, v in ast.iter_fields(node) if v is not None and v != [])
    return f"{type(node).__name__}({','.join(f'{k}={_canonical(v)}' for k, v in fields)})"
