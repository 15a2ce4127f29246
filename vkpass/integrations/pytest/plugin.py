"""The plugin's entry point. Every pytest run in the environment loads it, so it must never fail."""

import pytest

# The hooks need pytest 7. An older pytest runs as if vkpass were not installed.
pytest_plugins = ["vkpass.integrations.pytest.hooks"] if hasattr(pytest, "StashKey") else []
