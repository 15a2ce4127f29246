"""The search for a program that a pass gets wrong."""

from vkpass.fuzzing.fuzzer import fuzz

__all__ = ["fuzz"]
