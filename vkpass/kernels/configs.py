"""Runs under every config that an autotuner could pick.

Which config is fastest depends on the card, the sizes and noise, so a kernel is right only if it is
right under all of them. Nothing is timed here, and a tuner's cache is neither read nor written.
"""

import enum
import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from vkpass.compat.triton_compiler import kernel_ir, runtime_arguments
from vkpass.compat.triton_launches import KernelCall, launches_diverted
from vkpass.compat.triton_tuning import TunedLaunch, configs_chosen
from vkpass.results import progress

_MOST_MIXES = 16
_MOST_NAMED = 3

Skipped = Callable[[KernelCall, str], object]
"""Gets the launch of a config that need not run, and the config's description."""


class Round(enum.Enum):
    FIRST = enum.auto()
    """Each kernel has its first config. Without an autotuned launch this is the only round."""
    NEXT = enum.auto()
    """Each kernel moves on to its next config, until the longest list ends."""
    MIXED = enum.auto()
    """Another combination of configs, since the tuners of two kernels choose independently."""


class Configs:
    """Chooses the config of each autotuned launch, and discovers the configs as kernels run.

    A kernel has the same config wherever it is launched in one round, so two programs that share a
    kernel are compared under the same config.
    """

    def __init__(self, on_skipped: Skipped) -> None:
        self._on_skipped = on_skipped
        self._counts: dict[Any, int] = {}
        self._known: dict[Hashable, tuple[list[Any], list[Any]]] = {}
        self._number = 0
        self._mix: dict[Any, int] = {}
        self._ran: dict[Any, str] = {}

    @property
    def is_tuned(self) -> bool:
        """Whether a launch so far had several configs to choose from."""
        return bool(self._counts)

    @property
    def count(self) -> int:
        """The length of the longest list of configs so far."""
        return max(self._counts.values(), default=1)

    def rounds(self, task: str) -> Iterator[Round]:
        """Select each round's configs in turn while the caller runs its program, then the first."""
        yield Round.FIRST
        while self._number + 1 < self.count:
            self._select(self._number + 1, {})
            progress.announce(task, self._number, self.count)
            yield Round.NEXT
        for mix in _mixes(list(self._counts.values())):
            self._select(0, dict(zip(self._counts, mix, strict=False)))
            yield Round.MIXED
        self._select(0, {})

    def _select(self, number: int, mix: dict[Any, int]) -> None:
        self._number, self._mix = number, mix
        self._ran.clear()

    def candidates(self, launch: TunedLaunch) -> Iterator[Any]:
        """The config for this round, and then those to fall back on if the compiler rejects it."""
        configs, kernel = launch.configs, launch.kernel
        if launch.interpreted:
            if (key := launch.key) not in self._known:  # It holds their ids, so keep all configs.
                self._known[key] = self._distinct(launch), configs
            configs = self._known[key][0]
        self._counts[kernel] = max(self._counts.get(kernel, 1), len(configs))
        start = self._mix.get(kernel, self._number) % len(configs)
        for config in (*configs[start:], *configs[:start]):
            self._ran[kernel] = launch.describe(config)
            yield config

    def _distinct(self, launch: TunedLaunch) -> list[Any]:
        """Leave out each config that gives the IR, the grid and the arguments of an earlier one."""
        distinct: dict[Hashable, Any] = {}
        for config in launch.configs:
            try:
                with launches_diverted() as calls:
                    launch.launch_under(config)
                (call,) = calls
                key: Hashable = kernel_ir(call), call.grid, runtime_arguments(call)
            except Exception:  # The launch itself will raise this, in the config's own round.
                distinct[id(config)] = config
                continue
            if distinct.setdefault(id(config) if config.pre_hook else key, config) is not config:
                self._on_skipped(call, launch.describe(config))
        return list(distinct.values())

    def label(self, trial: str) -> str:
        """The name of a trial, with the configs that last ran in this round."""
        if len(self._ran) > _MOST_NAMED and not (self._number or self._mix):
            return f"{trial}, the first config of each kernel"
        return ", config ".join([trial, *self._ran.values()])


@contextmanager
def each_config(on_skipped: Skipped = lambda call, config: None) -> Iterator[Configs]:
    """Take over the choice of configs, on any device, for launches inside `cpu_triton`.

    On a CPU, configs that make the same launch of the same IR count as one.
    """
    configs = Configs(on_skipped)
    with configs_chosen(configs.candidates):
        yield configs


def _mixes(counts: Sequence[int]) -> list[tuple[int, ...]]:
    """The combinations that the earlier rounds left out, or a sample if there are many."""
    done = {tuple(number % n for n in counts) for number in range(max(counts, default=1))}
    if math.prod(counts) <= len(done) + _MOST_MIXES:
        return [mix for mix in itertools.product(*map(range, counts)) if mix not in done]
    source, mixes = random.Random(0), dict[tuple[int, ...], None]()
    while len(mixes) < _MOST_MIXES:
        if (mix := tuple(map(source.randrange, counts))) not in done:
            mixes[mix] = None
    return list(mixes)
