"""The private names that a graph pass needs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from vkpass.compat import private
from vkpass.compat.core import no_dispatch_modes

CustomGraphPass = private("torch._inductor.custom_graph_pass:CustomGraphPass")
can_auto_functionalize = private(
    "torch._higher_order_ops.auto_functionalize:can_auto_functionalize"
)
_python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")
_no_autocast = private("torch._C:_DisableAutocast")

UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
RESHAPE_ALIAS = torch.ops.aten._reshape_alias.default
TO_COPY = torch.ops.aten._to_copy.default

EAGER_ARGUMENTS_KEY = "eager_input_vals"
"""In `node.meta`: the fake arguments whose strides Inductor keeps for a custom op or kernel."""


def pattern_matcher() -> Any:
    return private("torch._inductor.pattern_matcher")


def call_pattern(target: Any, *args: Any, users: Any, **kwargs: Any) -> Any:
    """A `CallFunction` that allows keywords besides `kwargs`, which newer matchers do not."""
    matcher = pattern_matcher()

    class WithAnyKeywords(matcher.CallFunction):  # type: ignore[name-defined]
        def _match(self, node: Any, context: Any) -> Any:
            if not self._match_fns(node) or not kwargs.keys() <= node.kwargs.keys():
                return matcher.FailedMatch("another call")
            others = {name: matcher.Ignored() for name in node.kwargs}
            exact = matcher.CallFunction(target, *args, _users=users, **others | kwargs)
            return exact._match(node, context)

    return WithAnyKeywords(target, *args, _users=users, **kwargs)


def prefers_v2() -> bool:
    return bool(private("torch._inductor.config").enable_auto_functionalized_v2)


def size_hint(size: int | torch.SymInt) -> int | None:
    """The value that a size was traced with, if it has one. Adds no guard."""
    return size if isinstance(size, int) else size.node.hint


def size_expression(size: torch.SymInt) -> Any:
    """Hashable, and equal for sizes that are known to be equal."""
    return size.node.expr


@contextmanager
def inferring(fake_mode: Any) -> Iterator[None]:
    """Run ops on fake tensors as a tracer does, but record nothing and add no guard."""
    shapes = fake_mode.shape_env
    with (
        no_dispatch_modes(),
        _no_autocast(),
        torch.no_grad(),
        fake_mode,
        _python_dispatcher() if shapes else nullcontext(),
        shapes.suppress_guards() if shapes else nullcontext(),
    ):
        yield
