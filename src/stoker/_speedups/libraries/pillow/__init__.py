"""Pillow's images, decoders and operations. Importing this package declares their hooks."""

from stoker._speedups.libraries.pillow import cached, colour, filters, resizing  # noqa: F401
