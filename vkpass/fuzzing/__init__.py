"""The search for a program that a pass gets wrong: mutations, shrinking and reproducers."""

from vkpass.fuzzing.fuzzer import fuzz
from vkpass.fuzzing.verifying import verify

__all__ = ["fuzz", "verify"]
