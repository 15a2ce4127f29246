"""The global random generators: seeding them for a run, and putting them back afterwards."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch

from vkpass.results import UsageError


def check_seed(seed: Any) -> None:
    if type(seed) is not int or not 0 <= seed < 2**62:
        raise UsageError(f"seed should be an integer from 0 to 2**62, not {seed!r}")


def default_generators() -> list[torch.Generator]:
    """torch's generator for the CPU, and those of the GPUs once CUDA is in use."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *gpus]


def seed_generators(seed: int) -> None:
    """Seed torch, Python and NumPy. Call this inside `random_state_kept`.

    Unlike `torch.manual_seed`, this leaves no seed waiting for a GPU that is not yet in use.
    """
    for generator in default_generators():
        generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


def python_random_state() -> Any:
    """A value that changes with each draw from the global generator of Python or of NumPy."""
    return random.getstate(), pickle.dumps(numpy.random.get_state())


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Put back torch's, Python's and NumPy's random state on exit."""
    states = [(generator, generator.get_state()) for generator in default_generators()]
    python, array = random.getstate(), numpy.random.get_state()
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python)
        numpy.random.set_state(array)
