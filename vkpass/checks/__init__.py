"""The checks that users call. Each returns a `Report`."""
