"""Benchmarks of `Mix` and `Zip`."""
