"""The `imagenet` jobs, rewritten for other libraries."""
