"""Running two programs on hard inputs and finding a difference."""
