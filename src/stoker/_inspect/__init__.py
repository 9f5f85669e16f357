"""Walking the objects that a dataset holds."""
