"""`compare`: one function against another."""
