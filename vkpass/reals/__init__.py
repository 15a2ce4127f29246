"""Proofs that two graphs are the same function of real numbers. See docs/design/reals.md."""
