"""The store behind `DataLoader(cache=)`, for small files and whatever is decoded."""
