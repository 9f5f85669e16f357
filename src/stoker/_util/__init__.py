"""Errors, sizes and other small helpers that every folder may use."""
