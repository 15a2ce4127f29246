"""Everything that is particular to vLLM. Importing this package imports neither vLLM nor torch."""
