"""The datasets that stoker offers: `Records`, `Windows`, `cached` and packs.

Start at `records.py`, `windows.py`, `caches/cached.py`, `packs/packing.py` or `packs/packed.py`.
`tables/` reads DataFrames for the first two, and `fingerprint/` recognises a dataset for the rest.
The other modules here turn samples into bytes, share those bytes and check indices.
"""
