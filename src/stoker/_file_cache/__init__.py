"""The store behind `DataLoader(cache=)`, for small files and decoded pixels."""
