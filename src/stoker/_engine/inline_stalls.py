"""Reporting a stall with `num_workers=0`, where the loop's own thread is the one that is stuck.

The watchdog reads the loop's stack, so loading a sample costs nothing more.
"""

import sys
import threading
import traceback
from types import FrameType
from typing import Any

from stoker._engine import watchdog
from stoker._engine.loader_state import LoaderState
from stoker._engine.supervisor import stall_seconds
from stoker._protocol.messages import WorkerSpec
from stoker._system.stacks import without_plumbing
from stoker._worker.map_source import MapSource
from stoker._worker.stream_source import StreamSource
from stoker._worker.wrappers import describe_sample

_FRAMES_SHOWN = 40
_DEBUGGERS = "bdb", "pdb", "pydevd", "_pydevd_bundle"
# Each of these has the sample that it is loading in `key`, or the items so far in `items`.
_LOADING = {
    one.__code__ for one in (MapSource._extend, MapSource.samples, MapSource._get_in_thread)
}
_READING = {one.__code__ for one in (StreamSource._take, StreamSource._read)}


class InlineStalls:
    """A watch that reports when the loop's thread stays on one sample for too long."""

    def __init__(self, spec: WorkerSpec, loader_state: LoaderState) -> None:
        self.limit = stall_seconds()
        self._spec = spec
        self._loader_state = loader_state
        self._thread = 0
        self._activity: Any = None
        self._seconds = 0.0
        self._is_reported = False
        watchdog.add(self)

    def before_batch(self) -> None:
        self._thread = threading.get_ident()
        watchdog.keep_running()

    def close(self) -> None:
        watchdog.remove(self)

    def look(self, waited: float) -> None:
        """Report a sample that has not moved for `limit` seconds, from the watchdog's thread."""
        asked = self._loader_state.waiting_since
        frames = _stack(sys._current_frames().get(self._thread)) if asked else []
        doing, progress = self._describe(frames)
        if not frames or (asked, doing, progress) != self._activity or any(map(_debugs, frames)):
            self._activity, self._seconds, self._is_reported = (asked, doing, progress), 0.0, False
            return
        self._seconds += waited
        if self._seconds >= self.limit and not self._is_reported:
            self._is_reported = True
            busy = self._busy_frame(frames, doing)
            stack, files = traceback.format_stack(busy, _FRAMES_SHOWN), _files(_stack(busy))
            self._loader_state.notices.report_at_once(
                "stall",
                f"The DataLoader has stalled: no progress for {self._seconds:.0f} s. It keeps "
                f"waiting.\nThe training process (num_workers=0) is {doing}{files}.\n"
                + without_plumbing("".join(stack)),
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


def _files(frames: list[FrameType]) -> str:
    """Those that the innermost sample on this stack has opened."""
    for frame in frames:
        if frame.f_code in _READING:
            return str(frame.f_locals["self"].reads.latest())
        if frame.f_code in _LOADING:
            reads, names = frame.f_locals["self"].reads, frame.f_locals
            return str(
                reads.of(names["task"].id, names["row"]) if "row" in names else reads.current()
            )
    return ""


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [] if frame is None else [one for one, _ in traceback.walk_stack(frame)]


def _debugs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _DEBUGGERS
