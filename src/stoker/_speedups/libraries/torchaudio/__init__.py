"""torchaudio's hooks, which importing this package declares."""

from stoker._speedups.libraries.torchaudio import filters, loading  # noqa: F401
