"""Plans over arrays of pixels. They belong to no library."""
