"""Checks that notice a dataset's leaks, repeats and stale copies."""
