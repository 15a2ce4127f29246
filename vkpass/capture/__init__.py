"""Tracing a model to each stage, calling passes on its graphs, and keeping snapshots."""
