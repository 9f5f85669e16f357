"""`cached`: a store of samples that are read from their source once."""
