"""Front ends: the pytest plugin, the command line, CI suites, and Inductor and vLLM hooks."""
