"""What an op or a node does, and what users declare about it."""

from vkpass.ops.nodes import Effects, effects_of, written_inputs

__all__ = ["Effects", "effects_of", "written_inputs"]
