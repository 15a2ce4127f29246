"""Faults re-created from public bug reports. They are model-written and model-labelled."""

from importlib import import_module
from pathlib import Path


def load_cases(folder):
    """The case modules of one folder, by name."""
    names = sorted(path.stem for path in (Path(__file__).parent / folder).glob("[a-z]*.py"))
    return {name: import_module(f"tests.cases.{folder}.{name}") for name in names}
