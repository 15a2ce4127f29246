"""The verdict on one pass on one graph."""
