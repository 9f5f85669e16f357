"""Runs a user's command with a hook in each of its Python processes."""
