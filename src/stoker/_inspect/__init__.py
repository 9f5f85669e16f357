"""Tools that look into the objects that a dataset holds."""
