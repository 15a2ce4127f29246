"""A replacement for Triton's autotuner that runs the config that a check chooses."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vkpass.compat import patched, require
from vkpass.compat.triton_nodes import frozen_layouts, jit_function


@dataclass(frozen=True)
class TunedLaunch:
    """A launch whose autotuner has several configs."""

    tuner: Any
    configs: list[Any]
    """Those that the tuner's pruning leaves for these arguments."""
    interpreted: bool
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def kernel(self) -> Any:
        """The `@triton.jit` function. It identifies the kernel, as torch may rebuild the tuner."""
        return jit_function(self.tuner)

    @property
    def key(self) -> Hashable:
        """Equal when one call repeats, although it makes its tensors and its grid function anew."""
        keywords = {k: v for k, v in self.kwargs.items() if k != "grid" or not callable(v)}
        return self.kernel, tuple(map(id, self.configs)), frozen_layouts([self.args, keywords])

    def launch_under(self, config: Any) -> None:
        """Pass the launch on under `config`, through any heuristics, without the tuner's hooks."""
        self.tuner.fn.run(*self.args, **self.kwargs, **config.all_kwargs())

    def describe(self, config: Any) -> str:
        options = config.all_kwargs()
        varied = {
            k for c in self.tuner.configs for k, v in c.all_kwargs().items() if v != options.get(k)
        }
        shown = {k: v for k, v in options.items() if k in config.kwargs or k in varied}
        return " ".join([*(f"{k}={v}" for k, v in shown.items()), "of", self.kernel.__name__])


Chooser = Callable[[TunedLaunch], Iterable[Any]]
"""Gives the config to run, followed by those to try if the compiler rejects it."""


_overrides = SimpleNamespace(choose=lambda launch: launch.configs, rehearse=False)
_earlier_best: dict[Any, Any] = {}


def configs_chosen(choose: Chooser) -> AbstractContextManager[None]:
    """Let `choose` pick the config of each autotuned launch, on any device."""
    return patched(_overrides, "choose", choose)


def tuning_rehearsed() -> AbstractContextManager[None]:
    """Add the trial run and the hooks that an autotuned kernel gets on its first GPU call."""
    return patched(_overrides, "rehearse", True)


def publish(tuner: Any, config: Any) -> None:
    """Set `best_config`, which launchers read to learn the block sizes that ran.

    Some launchers also keep it, and bypass the tuner from then on. They cannot do that with a
    config that has a hook, so this one is given a hook that does nothing.
    """
    _earlier_best.setdefault(tuner, getattr(tuner, "best_config", None))
    tuner.best_config = copy.copy(config)
    tuner.best_config.pre_hook = config.pre_hook or (lambda arguments: None)


@contextmanager
def best_configs_kept() -> Iterator[None]:
    """Undo `publish` on exit."""
    try:
        yield
    finally:
        while _earlier_best:
            tuner, config = _earlier_best.popitem()
            tuner.best_config = config
            if config is None:
                del tuner.best_config


def run_tuned(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any], *, interpreted: bool) -> Any:
    """Run one config once, on any device. Nothing is timed, so the tuner's cache stays as it is."""
    named = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}

    def run(config: Any, hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
        publish(tuner, config)
        for before in filter(None, (config.pre_hook, hook)):
            before({**named, **config.all_kwargs()})
        return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    if len(tuner.configs) == 1:
        return run(tuner.configs[0])
    pruner = copy.copy(tuner)
    pruner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(pruner.prune_configs(kwargs))
    launch = TunedLaunch(tuner, configs, interpreted, args, kwargs)
    rejection: Exception = ValueError(f"pruning left no config of kernel {launch.kernel.__name__}")
    for config in _overrides.choose(launch) if configs else ():
        try:
            if _overrides.rehearse:
                run(config, tuner.pre_hook)
                tuner.post_hook({**named, **config.all_kwargs()}, exception=None)
                tuner.pre_hook({**named, **config.all_kwargs()}, reset_only=True)
            return run(config)
        except _rejections() as error:
            rejection = error
    raise rejection


def _rejections() -> tuple[type[Exception], ...]:
    """The errors that make the real autotuner skip a config."""
    return (
        require("triton.compiler.errors:CompileTimeAssertionFailure"),
        require("triton.runtime.errors:OutOfResources"),
        require("triton.runtime.errors:PTXASError"),
    )
