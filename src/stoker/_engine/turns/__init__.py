"""Which epoch a pass belongs to, and how the ranks agree on that."""
