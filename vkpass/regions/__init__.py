"""Testing only the parts of two graphs that changed, and proving the rest."""
