"""Moving a batch: the layout of nested samples, shared slots, pinning, the device."""
