"""Noticing that persistent workers pile up, as when each evaluation makes a loader and keeps it."""

import gc
import time
import weakref
from typing import Any

from stoker._engine.engine import Engine
from stoker._engine.loader_state import LoaderState

_PILE = 4

# By persistent engine: the line that made its loader, and when its workers started.
_engines: "weakref.WeakKeyDictionary[Engine, tuple[Any, float]]" = weakref.WeakKeyDictionary()
_told: set[Any] = set()


def add(engine: Engine, loader_state: LoaderState) -> None:
    """Loaders that were all made before any was read are a list, and no pile."""
    line = loader_state.setup.made_at

    def earlier() -> list[int]:
        ours = (one for one, (at, since) in _engines.items() if at == line and since < made)
        return [one.pool.size for one in ours if one.is_usable()]

    made = loader_state.made
    if line and line not in _told and len(earlier()) >= _PILE:
        gc.collect()
        if len(sizes := earlier()) >= _PILE:
            _told.add(line)
            loader_state.notices.once(
                "pile",
                f"Loaders with persistent workers pile up: {len(sizes)} earlier ones from "
                f"{line[0]}, line {line[1]}, are still alive, with {sum(sizes)} workers. Something "
                "keeps them, as Accelerate keeps all that it prepares. Make the loader once and "
                "reuse it, or turn persistent_workers off.",
            )
    _engines[engine] = line, time.monotonic()
