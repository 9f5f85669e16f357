"""Trial runs of a script's own loaders: `stoker verify` and `stoker doctor --tune`."""
