"""Front ends: the command line, the pytest plugin, CI suites, and the Dynamo and vLLM backends."""
