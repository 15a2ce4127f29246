"""Verdicts on the passes of real `torch.compile` calls."""

from vkpass.watching.watcher import Watcher, watch

__all__ = ["Watcher", "watch"]
