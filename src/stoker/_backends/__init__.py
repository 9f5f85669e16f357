"""Starting workers and reaching them, on this host or on Ray."""
