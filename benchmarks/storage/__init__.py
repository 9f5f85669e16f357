"""Benchmarks of caches, packs, `Records` and `Windows`."""
