"""Measurements of the host and of its processes."""
