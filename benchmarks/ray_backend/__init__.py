"""Benchmarks of `backend="ray"`."""
