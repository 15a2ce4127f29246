"""Proofs that two graphs behave alike, by symbolic execution over storages and index maps."""

from vkpass.prover.proof import Proof, prove
from vkpass.prover.regions import opaque_region

__all__ = ["Proof", "opaque_region", "prove"]
