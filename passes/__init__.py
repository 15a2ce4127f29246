"""The shipped graph passes, one a module. What they share is in `support`."""
