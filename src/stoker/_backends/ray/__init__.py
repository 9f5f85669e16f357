"""`backend="ray"`: the engine's pool on Ray actors."""
