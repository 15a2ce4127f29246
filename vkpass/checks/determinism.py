"""Check that outputs and gradients repeat bit for bit."""

from vkpass.checks.determinism_mode import deterministic

__all__ = ["deterministic"]
