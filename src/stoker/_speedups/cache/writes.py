"""Telling this process's caches of each file that it is about to change.

Python's audit events cover `open`, `os.open` and the rest under any name, and in every thread.
"""

import contextlib
import functools
import os
import sys
import weakref
from typing import Any, Protocol

from stoker._speedups.scope import current
from stoker._util import patching

_WRITING = os.O_WRONLY | os.O_RDWR
# For each event, which of its arguments is a path that gets new contents, and which one vanishes.
_EVENTS = {
    "open": (0, None),
    "os.truncate": (0, None),
    "os.link": (1, None),
    "os.symlink": (1, None),
    "os.rename": (1, 0),
    "os.remove": (None, 0),
}


class Watcher(Protocol):
    """A cache."""

    def drop(self, path: str, only_if_held: bool) -> None: ...


_watchers: list["weakref.ref[Watcher]"] = []


def watch(cache: Watcher) -> None:
    _start()
    _watchers.append(weakref.ref(cache, _watchers.remove))


def announce(path: Any) -> None:
    """Other code than a dataset's may be making the files that are to be loaded, and cached."""
    for watcher in tuple(_watchers):
        if (cache := watcher()) is not None:
            # The path may be a descriptor, or a mistake that the call itself will report.
            with contextlib.suppress(TypeError, ValueError, OSError):
                cache.drop(os.fsdecode(path), only_if_held=current.cache is None)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _watchers and (event != "open" or arguments[2] & _WRITING):
        changed, removed = _EVENTS[event]
        if changed is not None:
            announce(arguments[changed])
        if removed is not None and current.cache is not None:
            announce(arguments[removed])


def _save(original: Any, obj: Any, f: Any, *arguments: Any, **options: Any) -> Any:
    announce(f)
    return original(obj, f, *arguments, **options)


@functools.cache
def _start() -> None:
    import torch

    sys.addaudithook(_audit)
    patching.divert(torch.save, _save)  # It opens its file in C++.
