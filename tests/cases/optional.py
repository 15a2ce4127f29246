"""Optional packages: without them a test is skipped, except in CI, where it fails."""

import importlib
import os

import pytest


def _missing(reason):
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        _missing(f"{module} cannot be imported: {error}")


def need_transformers():
    return need("transformers")
