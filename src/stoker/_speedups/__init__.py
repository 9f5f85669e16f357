"""Exact fast paths for the library calls that a dataset makes while it loads a sample."""
