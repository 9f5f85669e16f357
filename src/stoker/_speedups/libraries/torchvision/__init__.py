"""The two versions of torchvision's transforms. `v1` and `v2` declare their hooks."""
