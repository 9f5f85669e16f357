"""Things to load from: `Records`, `Windows`, `cached` and packs."""
