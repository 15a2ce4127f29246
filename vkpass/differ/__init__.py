"""Match two graphs: op counts, expectations, the structural diff and the changed regions."""

from vkpass.differ.expectations import Count, absent, count, present
from vkpass.differ.hunks import diff
from vkpass.differ.labels import op_label
from vkpass.differ.outlines import Listing, Outline, outline, view

__all__ = [
    "Count",
    "Listing",
    "Outline",
    "absent",
    "count",
    "diff",
    "op_label",
    "outline",
    "present",
    "view",
]
