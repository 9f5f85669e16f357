"""The public `DataLoader` and `Zip`."""
