"""Readers of the DataFrames, arrays and tensors that `Records` and `Windows` are given."""
