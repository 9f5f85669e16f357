"""The native core: its C sources in `core/`, and the Python functions that call them."""
