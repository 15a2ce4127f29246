"""The keys under which the parts of the plugin share data."""

from typing import Any

import pytest

SEED = pytest.StashKey[int | None]()
"""The value of --vkpass-seed, or None."""

OUTBOX = pytest.StashKey[dict[str, Any]]()
"""Plain data that a test attaches to its report, for the process that sums up the run."""
