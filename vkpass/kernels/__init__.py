"""Triton on a CPU: launches, exact bounds, and tables of addresses."""

from vkpass.compat.triton_launches import KernelCall
from vkpass.kernels.addresses import Relocation, address_tables, reachable
from vkpass.kernels.launching import (
    around_launches,
    cpu_triton,
    has_triton,
    recorded_launches,
    shuffled_programs,
    stops_kept,
)

__all__ = [
    "KernelCall",
    "Relocation",
    "address_tables",
    "around_launches",
    "cpu_triton",
    "has_triton",
    "reachable",
    "recorded_launches",
    "shuffled_programs",
    "stops_kept",
]
