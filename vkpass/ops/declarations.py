"""What a user declares about inputs and ops."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from vkpass.compat.custom_ops import qualified_name
from vkpass.ops.framework import FRAMEWORK
from vkpass.results import Finding, Kind, UsageError

InputName = str | int
"""A position in `args`, or the name of an argument, parameter or buffer."""

Domain = tuple[float, float]
"""The lowest and highest value, both included."""

State = Tensor | Iterable[Tensor] | Mapping[str, Tensor]


@dataclass(frozen=True)
class Declarations:
    donated: tuple[InputName, ...] = ()
    """Inputs that a pass may overwrite, or return."""
    domains: Mapping[InputName, Domain] = field(default_factory=dict)
    stateful: tuple[Any, ...] = ()
    """Ops that read or write state that is not among their arguments."""
    references: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    """Functions to run in place of ops that cannot run here."""
    waive: Mapping[str, str] = field(default_factory=dict)
    """Kinds of finding to accept, each with its reason."""
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """Tensors outside the arguments that ops read or write in a way that vkpass cannot detect."""

    @classmethod
    def checked(
        cls,
        *,
        donated: Iterable[InputName] = (),
        domains: Mapping[InputName, Domain] | None = None,
        stateful: Iterable[Any] = (),
        references: Mapping[Any, Callable[..., Any]] | None = None,
        waive: Mapping[str, str] | Iterable[str] | None = None,
        state: State = (),
    ) -> "Declarations":
        """Build from the keyword arguments of a public call."""
        for name, mapping in (("domains", domains), ("references", references)):
            if mapping is not None and not isinstance(mapping, Mapping):
                raise UsageError(f"{name} should be a dict, not {type(mapping).__name__}")
        for op, function in (references or {}).items():
            if not callable(function):
                raise UsageError(f"the reference for {op} should be a function, not {function!r}")
        return cls(
            donated=_several(donated),
            domains={name: _domain(name, domain) for name, domain in (domains or {}).items()},
            stateful=_several(stateful),
            references=dict(references or {}),
            waive=_waivers(waive),
            state=_named_state(state),
        )

    def is_stateful(self, op: Any) -> bool:
        return any(names_op(declared, op) for declared in self.stateful)

    def reference_for(self, op: Any) -> Callable[..., Any] | None:
        given = (function for name, function in self.references.items() if names_op(name, op))
        return next(given, None) or FRAMEWORK.reference_for(op)

    def waived(self, finding: Finding) -> Finding:
        """The finding, without its verdict if its kind is waived."""
        reason = self.waive.get(finding.kind.value)
        return finding if reason is None else replace(finding, verdict=None, waived=reason)

    def lines(self) -> list[str]:
        return [
            *(f"input {name!r} is donated" for name in self.donated),
            *(f"input {name!r} lies in [{lo}, {hi}]" for name, (lo, hi) in self.domains.items()),
            *(f"{name} is state outside the arguments" for name in self.state),
            *(f"{op_name(op)} is stateful" for op in self.stateful),
            *(f"{op_name(op)} has a reference implementation" for op in self.references),
            *(f"findings of kind {kind} are waived: {why}" for kind, why in self.waive.items()),
        ]


def names_op(declared: Any, op: Any) -> bool:
    """True if `declared` is the overload `op`, its packet, its `custom_op` or its name."""
    name = op_name(declared)
    return declared is op or name in (str(op), str(getattr(op, "overloadpacket", op)))


def op_name(declared: Any) -> str:
    """The name of an overload, a packet or a `custom_op`, such as "my.op.default" or "my.op"."""
    return str(qualified_name(declared) or declared).removeprefix("torch.ops.").replace("::", ".")


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple | set | frozenset | range) else (value,)


def _named_state(state: Any) -> dict[str, Tensor]:
    if not isinstance(state, Mapping):
        several = isinstance(state, Iterable) and not isinstance(state, Tensor | str)
        state = {f"state[{i}]": value for i, value in enumerate(state if several else [state])}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"state should hold tensors, but {name} is a {type(value).__name__}")
    return {str(name): value for name, value in state.items()}


def is_under(path: str, name: InputName) -> bool:
    """True if a declaration for `name` covers the tensor at `path`."""
    return path == name or path.startswith((f"{name}.", f"{name}["))


def _domain(name: InputName, domain: Any) -> Domain:
    pair = isinstance(domain, list | tuple) and len(domain) == 2
    if not (pair and all(isinstance(end, int | float) for end in domain)):
        raise UsageError(f"the domain of {name!r} should be (lowest, highest), not {domain!r}")
    if not domain[0] <= domain[1]:
        raise UsageError(f"the domain of {name!r} is empty: {domain!r}")
    return domain[0], domain[1]


# Waiving one of these would make something unchecked read as passed.
_UNWAIVABLE = (Kind.NOT_CHECKED, Kind.INTERNAL, Kind.PASS_RAISED, Kind.INVALID_GRAPH)


def _waivers(waive: Any) -> dict[str, str]:
    if not isinstance(waive, Mapping):
        waive = dict.fromkeys(_several(waive or ()), "no reason given")
    known = [kind.value for kind in Kind if kind not in _UNWAIVABLE]
    for kind in waive:
        if kind not in known:
            raise UsageError(f"cannot waive {kind!r}; the kinds are {', '.join(known)}")
    return {str(kind): str(reason) for kind, reason in waive.items()}
