"""Measurements of the host, of processes and of datasets, shared by the loader and the doctor."""
