"""The patterns to audit: those that the user's passes hold, or Inductor's own."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule

from vkpass.auditing.reaching import matchers_held_by
from vkpass.capture.calling import NamedPass, on_module, resolve_passes
from vkpass.compat import inductor, pattern_trees, patterns
from vkpass.compat.inductor_patterns import NEED_TF32, SETTINGS_BY_PREFIX, Place, inductors_matchers
from vkpass.judging.trace import captured
from vkpass.options import Options
from vkpass.results import UsageError


@dataclass(frozen=True, eq=False)
class Pattern:
    name: str
    """"pass: pattern". A second pattern of the same name ends in "#2"."""
    entry: Any
    place: Place
    owner: NamedPass | None = None
    """The user's pass that holds it. None for a pattern of Inductor's."""
    siblings: Sequence[Any] = ()
    """The other entries of that pass."""

    @cached_property
    def pre_grad(self) -> bool:
        return not pattern_trees.matches_operators(self.entry)

    @property
    def is_lowering(self) -> bool:
        return patterns.makes_lowering(self.entry)

    @property
    def frozen(self) -> bool:
        """True if it runs on graphs whose parameters have become constants."""
        return bool(self.place.settings.get("freezing"))

    def apply(self, module: GraphModule) -> GraphModule:
        """Run this pattern and no other. A user's pass does the rest of its work as usual."""
        if self.owner:
            with pattern_trees.switched_off(self.siblings):
                return self.owner.run(module, is_inference=True)
        with inductor.config.patch(self.place.settings):
            pattern_trees.alone(self.entry).apply(module.graph)
        return module

    def as_pass(self) -> NamedPass:
        return replace(resolve_passes(on_module(self.apply))[0], name=self.name, given=self)


def inductors_patterns(device: torch.device) -> list[Pattern]:
    return _numbered(
        Pattern(_name(place.name, entry), entry, _place_of(entry, place, device))
        for matcher, place in inductors_matchers(device)
        for entry in patterns.entries(matcher)
    )


def _place_of(entry: Any, place: Place, device: torch.device) -> Place:
    name, settings = patterns.pattern_name(entry) or "", dict(place.settings)
    for prefix, more in SETTINGS_BY_PREFIX.items():
        settings |= more if name.startswith(prefix) else {}
    tf32 = device.type == "cuda" and name.startswith(NEED_TF32)
    return replace(place, settings=settings, tf32=tf32)


def patterns_in(passes: Sequence[NamedPass]) -> list[Pattern]:
    if not passes:
        raise UsageError("passes is empty, so there is nothing to audit")
    found = []
    for member in passes:
        entries = entries_of(member)
        if not entries:
            raise UsageError(
                f"{member.name} has no PatternMatcherPass with a pattern in it; "
                "check a pass of any other kind on a model, with verify or fuzz"
            )
        for entry in entries:
            others = [other for other in entries if other is not entry]
            found.append(
                Pattern(_name(member.name, entry), entry, Place(member.name), member, others)
            )
    return _numbered(found)


def entries_of(member: NamedPass) -> list[Any]:
    with pattern_trees.examples_kept():  # a pass may register its patterns on its first call
        matchers = [*_applied_by(member), *matchers_held_by(member.function)]
    return list({id(e): e for matcher in matchers for e in patterns.entries(matcher)}.values())


def selected(found: Sequence[Pattern], texts: Sequence[str]) -> list[Pattern]:
    """The patterns whose name contains a text or matches it as a glob. No texts select all."""

    def matches(pattern: Pattern, text: str) -> bool:
        return text in pattern.name or fnmatchcase(pattern.name, text)

    for text in texts:
        if not any(matches(pattern, text) for pattern in found):
            passes = ", ".join(dict.fromkeys(pattern.place.name for pattern in found))
            raise UsageError(f"no pattern has {text!r} in its name; the passes are {passes}")
    return [p for p in found if not texts or any(matches(p, text) for text in texts)]


def _applied_by(member: NamedPass) -> list[Any]:
    """The matchers that the pass applies to a graph with no calls. It may keep them anywhere."""
    with captured(lambda x: x, [torch.ones(2, device="cpu")], [member], Options()) as capture:
        return [matcher for edit in capture.graphs[0].history.edits for matcher in edit.matchers]


def _name(pass_name: str, entry: Any) -> str:
    return f"{pass_name}: {patterns.pattern_name(entry) or patterns.roots(entry)[0]}"


def _numbered(found: Iterable[Pattern]) -> list[Pattern]:
    seen: Counter[str] = Counter()
    numbered = []
    for pattern in found:
        seen[pattern.name] += 1
        count = seen[pattern.name]
        numbered.append(replace(pattern, name=f"{pattern.name}#{count}") if count > 1 else pattern)
    return numbered
