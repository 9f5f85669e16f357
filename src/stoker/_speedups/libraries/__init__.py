"""Each library's fast paths and cached readers. `runtime/registry.py` lists them."""
