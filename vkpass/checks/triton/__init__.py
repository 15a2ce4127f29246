"""`check_triton`: the ways to launch a kernel, and compiling it."""
