"""`check_memory`: stray accesses and unwritten outputs."""
