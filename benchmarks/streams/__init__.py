"""Benchmarks of streams, batches by tokens, and even ranks."""
