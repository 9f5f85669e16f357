"""The cache behind `DataLoader(cache=)`: the bytes of small files, and decoded pixels."""
