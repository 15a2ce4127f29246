"""What an op or a node does, and what users declare about it."""
