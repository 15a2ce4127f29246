"""The function that a dispatcher's callers call, made as cheap as the signatures allow.

Passing on `**kwargs` twice costs about ten plain calls. A function that spells out its parameters
costs one or two, so it is generated where possible, as `dataclasses` does with `__init__`.
"""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

Function = Callable[..., Any]

_ENTRY = """
def dispatch({parameters}):
    return (chosen__[0] if not eligible__ or eligible__({arguments}) else stock__)({arguments})
"""


def entry(
    stock: Function, fast: Function, eligible: Function | None, chosen: list[Function]
) -> Function:
    """A function that sends eligible calls to `chosen[0]`, and the others to `stock`."""
    if (spelling := _spelling(stock, fast, eligible)) is not None:
        scope: dict[str, Any] = {"chosen__": chosen, "eligible__": eligible, "stock__": stock}
        exec(compile(_ENTRY.format(**spelling), "<vkpass.checked_dispatch>", "exec"), scope)
        for defaults in ("__defaults__", "__kwdefaults__"):
            setattr(scope["dispatch"], defaults, getattr(stock, defaults))
        return scope["dispatch"]

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            target = chosen[0] if not eligible or eligible(*args, **kwargs) else stock
            return target(*args, **kwargs)
        # Passing on an empty `**kwargs` would cost as much as a call.
        return (chosen[0] if not eligible or eligible(*args) else stock)(*args)

    return dispatch


def _spelling(stock: Function, fast: Function, eligible: Function | None) -> dict[str, str] | None:
    """The parameter and argument lists, if all three functions declare the same parameters."""
    functions = (stock, fast, eligible or stock)
    if not all(map(inspect.isfunction, functions)):
        return None
    declared, *others = (
        [Parameter(p.name, p.kind) for p in signature.parameters.values()]
        for signature in (inspect.signature(f, follow_wrapped=False) for f in functions)
    )
    variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared)
    if variadic or any(other != declared for other in others):
        return None
    arguments = (f"{p.name}={p.name}" if p.kind == p.KEYWORD_ONLY else p.name for p in declared)
    return {"parameters": str(inspect.Signature(declared))[1:-1], "arguments": ", ".join(arguments)}
