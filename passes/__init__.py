"""The shipped graph passes, one in each module. Their shared code is in `support`."""
