"""Check the patterns of a pass with no model."""

from vkpass.auditing.auditor import audit

__all__ = ["audit"]
