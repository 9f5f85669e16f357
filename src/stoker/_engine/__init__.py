"""Scheduling and supervision, in the training process."""
