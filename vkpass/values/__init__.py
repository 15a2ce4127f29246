"""Tensors, sizes and graphs as values: copying them, describing them and finding them."""
