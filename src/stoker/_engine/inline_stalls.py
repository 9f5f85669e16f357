"""Reporting a stall with `num_workers=0`, where the loop's own thread is the one that is stuck.

One sleeping thread serves all such loaders while an epoch is under way. It reads the loop's stack,
so loading a sample costs nothing more. It is ended before a fork, and the next batch restarts it.
"""

import os
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import Any

from stoker._engine.loader_state import LoaderState
from stoker._engine.notices import log
from stoker._engine.supervisor import stall_seconds
from stoker._protocol.messages import WorkerSpec
from stoker._worker.map_source import MapSource
from stoker._worker.stream_source import StreamSource
from stoker._worker.wrappers import describe_sample

_LONGEST_TICK = 1.0
_FRAMES_SHOWN = 12
_DEBUGGERS = "bdb", "pdb", "pydevd", "_pydevd_bundle"
# Each of these has the sample that it is loading in `key`, or the items so far in `items`.
_LOADING = {
    one.__code__ for one in (MapSource._extend, MapSource.samples, MapSource._get_in_thread)
}
_READING = {one.__code__ for one in (StreamSource.fetch, StreamSource._read)}


class InlineStalls:
    """Watches one epoch."""

    def __init__(self, spec: WorkerSpec, loader_state: LoaderState) -> None:
        self.limit = stall_seconds()
        self._spec = spec
        self._loader_state = loader_state
        self._thread = 0
        self._activity: Any = None
        self._seconds = 0.0
        self._is_reported = False
        _watches.add(self)

    def before_batch(self) -> None:
        self._thread = threading.get_ident()
        if not _watchdogs:
            _Watchdog().start()

    def close(self) -> None:
        _watches.discard(self)
        if not _watches:
            _stop()

    def look(self, waited: float) -> None:
        """In the watchdog's thread."""
        asked = self._loader_state.waiting_since
        frames = _stack(sys._current_frames().get(self._thread)) if asked else []
        doing, progress = self._describe(frames)
        if not frames or (asked, doing, progress) != self._activity or any(map(_debugs, frames)):
            self._activity, self._seconds, self._is_reported = (asked, doing, progress), 0.0, False
            return
        self._seconds += waited
        if self._seconds >= self.limit and not self._is_reported:
            self._is_reported = True
            self._report(
                f"The DataLoader has stalled: no progress for {self._seconds:.0f} s. It keeps "
                f"waiting.\nThe training process (num_workers=0) is {doing}.\n"
                + "".join(traceback.format_stack(self._busy_frame(frames, doing), _FRAMES_SHOWN))
            )

    def _describe(self, frames: list[FrameType]) -> tuple[str, int]:
        for frame in frames:
            if frame.f_code not in _LOADING and frame.f_code not in _READING:
                continue
            names = frame.f_locals
            if names["self"].spec is not self._spec:
                continue  # A dataset may use a loader of its own.
            if frame.f_code in _READING:
                count = names.get("count", len(names.get("items", ())))
                stream = type(self._spec.dataset).__name__
                return f"reading item {count} of a batch from {stream}", 0
            if "key" in names:
                doing = f"loading {describe_sample(self._spec.dataset, names['key'])}"
                return doing, names.get("row", len(names.get("samples", ())))
        return "making a batch", 0

    def _busy_frame(self, frames: list[FrameType], doing: str) -> FrameType:
        """With `threads`, the loop only waits for the thread that has the sample."""
        others = (top for ident, top in sys._current_frames().items() if ident != self._thread)
        if self._spec.threads > 1 and doing.startswith("loading"):
            return next(
                (top for top in others if self._describe(_stack(top))[0] == doing), frames[0]
            )
        return frames[0]

    def _report(self, text: str) -> None:
        try:
            self._loader_state.notices.report_at_once("stall", text)
        except Warning:  # Filters make it an error, which nobody could catch in this thread.
            log.warning("%s", text)


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [] if frame is None else [one for one, _ in traceback.walk_stack(frame)]


def _debugs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _DEBUGGERS


class _Watchdog(threading.Thread):
    """The thread that looks at every watched loader in turn."""

    def __init__(self) -> None:
        super().__init__(name="stoker stalls", daemon=True)
        self.is_over = threading.Event()
        _watchdogs.append(self)

    def run(self) -> None:
        # Ticks are counted, not read off a clock, so that a suspended process has not stalled.
        while not self.is_over.wait(tick := _tick()):
            _look_at_all(tick)


def _look_at_all(waited: float) -> None:
    for watch in _all_watches():
        watch.look(waited)


def _all_watches() -> list[InlineStalls]:
    try:
        return list(_watches)
    except RuntimeError:  # The loop has just begun an epoch.
        return []


def _tick() -> float:
    return max(0.01, min([_LONGEST_TICK, *(watch.limit / 4 for watch in _all_watches())]))


def _stop() -> None:
    while _watchdogs:
        watchdog = _watchdogs.pop()
        watchdog.is_over.set()
        if watchdog.is_alive() and watchdog is not threading.current_thread():
            watchdog.join(_LONGEST_TICK)


_watches: "weakref.WeakSet[InlineStalls]" = weakref.WeakSet()
_watchdogs: list[_Watchdog] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop, after_in_child=_watches.clear)
