"""`check_determinism`: repeatable outputs and gradients."""
