"""Choose the next program. The choice depends only on the seed and on the earlier results."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

from vkpass.fuzzing.mutations import at_random, systematic
from vkpass.programs.preconditions import Preconditions
from vkpass.programs.printing import annotated_source
from vkpass.programs.probing import Probe
from vkpass.programs.program import Program

MOST_CHANGES = 3

_SINGLES_FIRST = 128
_SINGLES_LATER = 0.65
_MOST_CALLS = 56
_MOST_NEW_OUTPUTS = 24  # tracing many views of one written tensor takes quadratic time
_MOST_PARENTS = 512
_GIVE_UP_AFTER = 200
_NOVELTY_WEIGHT, _FIRING_WEIGHT, _UNFIRED_NOVELTY_WEIGHT = 12.0, 1.0, 3.0


class Corpus:
    def __init__(
        self,
        origins: Sequence[Program],
        custom_ops: Sequence[Any],
        preconditions: Preconditions,
        seed: int,
    ) -> None:
        self._custom_ops, self._preconditions = custom_ops, preconditions
        self._rng = random.Random(seed)
        streams = (systematic(origin, custom_ops) for origin in origins)
        self._singles: Iterator[Program] = filter(None, chain.from_iterable(zip_longest(*streams)))
        self._parents, self._weights = list(origins), [_FIRING_WEIGHT] * len(origins)
        self._origins = len(origins)
        self._most_outputs = max((len(p.outputs) for p in origins), default=0) + _MOST_NEW_OUTPUTS
        self._seen = {hash(annotated_source(origin)) for origin in origins}
        self._reached: set[Any] = set()
        self._valid = 0

    def next_program(self) -> Program | None:
        """Return None once no new program can be found."""
        for _ in range(_GIVE_UP_AFTER):
            single = self._valid < _SINGLES_FIRST or self._rng.random() < _SINGLES_LATER
            program = (next(self._singles, None) if single else None) or self._combination()
            if program is None or not program.reads_an_input or len(program.calls) > _MOST_CALLS:
                continue
            if len(program.outputs) > self._most_outputs:
                continue
            key = hash(annotated_source(program))
            if key not in self._seen and self._preconditions.hold_for(program):
                self._seen.add(key)
                return program
        return None

    def _combination(self) -> Program | None:
        [parent] = self._rng.choices(self._parents, self._weights)
        return at_random(parent, self._custom_ops, self._rng)

    def learn(self, result: Probe) -> None:
        """Keep a program for further mutation, with more weight if it gave new coverage."""
        assert result.program is not None
        self._valid += 1
        novel = not result.reached <= self._reached
        self._reached |= result.reached
        depth = len(result.program.changes)
        if not 0 < depth < MOST_CHANGES or result.symptoms or not (novel or result.judged):
            return
        if result.program.dynamic != self._parents[0].dynamic:
            return  # the user asked about static sizes, so one dynamic program is enough
        weight = _NOVELTY_WEIGHT if novel else _FIRING_WEIGHT
        self._parents.append(result.program)
        self._weights.append((weight if result.judged else _UNFIRED_NOVELTY_WEIGHT) / depth)
        if len(self._parents) > _MOST_PARENTS:
            changed = range(self._origins, len(self._parents))
            dropped = min(self._rng.sample(changed, 2), key=self._weights.__getitem__)
            del self._parents[dropped], self._weights[dropped]
