"""The states and seeds of random generators."""
