"""OpenCV's readers of pictures. Importing this package declares their hooks."""

from stoker._speedups.libraries.opencv import cached, png  # noqa: F401
