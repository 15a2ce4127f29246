"""Guards that run in production and return no report."""
