"""`pack` and `Packed`: a dataset as a few large shards."""
