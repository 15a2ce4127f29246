"""Triton on a CPU: launches, autotune configs, exact bounds, and tables of addresses."""

from vkpass.compat.triton_launches import KernelCall
from vkpass.compat.triton_tuning import tuning_rehearsed
from vkpass.kernels.addresses import Relocation, address_tables, reachable
from vkpass.kernels.configs import Configs, Round, each_config
from vkpass.kernels.launching import (
    around_launches,
    cpu_triton,
    has_triton,
    interpret,
    interpreted_by,
    recorded_launches,
    shuffled_programs,
    stops_kept,
)

__all__ = [
    "Configs",
    "KernelCall",
    "Relocation",
    "Round",
    "address_tables",
    "around_launches",
    "cpu_triton",
    "each_config",
    "has_triton",
    "interpret",
    "interpreted_by",
    "reachable",
    "recorded_launches",
    "shuffled_programs",
    "stops_kept",
    "tuning_rehearsed",
]
