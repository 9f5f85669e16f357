"""PyAV's video decoders through the cache."""
