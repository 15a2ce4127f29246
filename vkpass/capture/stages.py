"""The old home of these names, until their importers have moved."""

from vkpass.capture.capturing import Capture, capture
from vkpass.capture.capturing import ModelCall as Call

__all__ = ["Call", "Capture", "capture"]
