"""What an op does: effects from its schema, and what users declare about it."""
