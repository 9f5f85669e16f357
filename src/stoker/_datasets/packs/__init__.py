"""Packs: datasets that are stored as a few large Arrow shards.

Writing goes from `packing` through `reading` and `draft` to `publishing`. Loading goes from
`packed` through `shard_set` to `shard`, by way of `downloads` for a URL. `plain`, `layout`,
`fields`, `columns` and `manifest` define the format, in the order that a sample meets them.
"""
