"""Reports for people and for tools. Only the `graphs` module imports torch."""

from vkpass.reporting.documents import read_reports
from vkpass.reporting.formats import FORMATS, render, write
from vkpass.reporting.terminal import progress_bar, show

__all__ = ["FORMATS", "progress_bar", "read_reports", "render", "show", "write"]
