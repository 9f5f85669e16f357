"""Benchmarks of one loader."""
