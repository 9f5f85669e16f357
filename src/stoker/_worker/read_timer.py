"""Timing the share of some batches that goes to calls which a cache would serve.

It is a profile function, since a library that is handed its file in one call may decode it in
another. Its figures only choose the advice in `stoker run`'s summary.
"""

import dataclasses
import io
import math
import sys
import threading
from time import perf_counter
from types import FrameType
from typing import Any

import numpy as np
import torch

from stoker._inspect.objects import fields
from stoker._speedups.runtime import hooks
from stoker._transport.layout import weigh
from stoker._util import events
from stoker._worker.reads import QUICK_BATCH
from stoker._worker.vitals import seconds_not_blocked

# All that these do is read, so each call counts, and not only those that are declared as readers.
_READING_PACKAGES: tuple[str, ...] = "torchcodec.", "decord.", "nibabel.", "h5py.", "soundfile"
_READING_PACKAGES += ("stoker._speedups.pixels.png", "stoker._speedups.libraries.pillow.jpeg")
_MOST_COST = 0.02  # Seconds that watching may add to a batch.
_CALL_COST = 1.6  # Times the profile function's own time, since Python's call of it is not seen.
_LONGEST_LOOK = 50e-6  # Any longer, and it has waited for a core, as the rest of the batch does.
_COST_RATIO = 200
_HIT_SECONDS, _HIT_BYTES_PER_SECOND = 200e-6, 2e9  # What a cache takes in place of the call.


class ReadTimer:
    """A context for each batch. It times a few, for at most a two-hundredth of the time."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._began = self._not_blocked = 0.0
        self._next = float("inf")  # A first batch has the self-checks.
        self._is_timing = self._is_held = self._has_encoded = False
        self._open: dict[int, tuple[Any, float, float]] = {}  # By thread: call, start, cost then.
        self._cost = self._served = self._reading = self._nbytes = 0.0

    def __enter__(self) -> None:
        self._began = perf_counter()
        self._is_timing = self._began > self._next and not (
            sys.getprofile() or threading.getprofile()
        )
        if self._is_timing:
            self._cost = self._served = self._reading = self._nbytes = 0.0
            self._is_held = True
            self._not_blocked = seconds_not_blocked()
            hooks.READERS.hold(self)
            threading.setprofile(self._see)
            sys.setprofile(self._see)

    def __exit__(self, *exception: object) -> None:
        now = perf_counter()
        if self._is_timing:
            self._stop()
        if self._is_held:
            self._is_held = False
            hooks.READERS.release(self)
        elif self._next == float("inf") and now - self._began > QUICK_BATCH:
            self._next = now

    def take(self) -> dict[str, float]:
        """Of a timed batch: the seconds `timed`, those `served`, and the bytes `decoded`."""
        totals, self._totals = self._totals, {}
        return totals

    def _stop(self) -> None:
        self._is_timing = False
        sys.setprofile(None)
        threading.setprofile(None)
        self._open.clear()
        now, cost = perf_counter(), self._cost
        self._next = now + _COST_RATIO * cost
        blocked = max(0.0, now - self._began - (seconds_not_blocked() - self._not_blocked))
        if (timed := now - self._began - cost) > 0:
            # A file that is in memory already is read no faster from a cache.
            served = min(timed, self._served + min(self._reading, blocked))
            self._totals = {"timed": timed, "served": served, "decoded": self._nbytes}

    def _see(self, frame: FrameType, event: str, value: Any) -> None:
        began = perf_counter()
        if self._is_timing:
            try:
                self._look(frame, event, value)
            except Exception:  # It would be raised in the dataset's own code.
                self._open.clear()
            self._cost += _CALL_COST * min(perf_counter() - began, _LONGEST_LOOK)
        else:
            sys.setprofile(None)

    def _look(self, frame: FrameType, event: str, value: Any) -> None:
        thread = threading.get_ident()
        if (call := self._open.get(thread)) is not None:
            if call[0] is (frame if event == "return" else value) and event != "c_call":
                self._end(self._open.pop(thread), frame, value if event == "return" else None)
        elif self._cost > _MOST_COST:
            self._stop()
        elif event == "call":
            module = str(frame.f_globals.get("__name__"))
            if module.startswith("torch._dynamo"):  # It would try to compile this function.
                self._stop()
            elif frame.f_code is events.on_read.__code__:
                self._open[thread] = frame.f_back, perf_counter(), self._cost
            elif module.startswith(_READING_PACKAGES) or _decodes_image(frame, module):
                self._open[thread] = frame, perf_counter(), self._cost
        elif event == "c_call" and isinstance(getattr(value, "__self__", None), io.IOBase):
            self._open[thread] = value, perf_counter(), self._cost

    def _end(self, call: tuple[Any, float, float], frame: FrameType, result: Any) -> None:
        seconds = perf_counter() - call[1] - (self._cost - call[2])
        if call[0] is not frame or isinstance(result, io.IOBase):
            self._reading += seconds
            return
        nbytes = copied = _bytes_in(result)
        if _decodes_image(frame, str(frame.f_globals.get("__name__"))):  # It is kept whole.
            nbytes = 3 * math.prod(frame.f_locals["self"].size)
            copied = copied if isinstance(result, np.ndarray) else nbytes
        # What a sample has itself encoded, as an augmentation may, is new each time.
        around = getattr(frame.f_locals.get("around"), "__qualname__", "")
        encodes = around.startswith(f"{hooks.encoder.__name__}.")
        if encodes or (self._has_encoded and nbytes):
            self._has_encoded = encodes
        elif (saved := seconds - _HIT_SECONDS - copied / _HIT_BYTES_PER_SECOND) > 0:
            self._served += saved
            self._nbytes += nbytes


def _bytes_in(result: Any) -> int:
    """It looks into no library's container, since listing an HDF5 group opens all its members."""
    if dataclasses.is_dataclass(type(result)):
        return sum(map(_bytes_in, fields(result).values()))
    if type(result) in (list, tuple):
        return sum(map(_bytes_in, result[:64])) * len(result) // max(1, len(result[:64]))
    return weigh(result) if isinstance(result, np.ndarray | torch.Tensor | bytes) else 0


def _decodes_image(frame: FrameType, module: str) -> bool:
    """Whether it is Pillow's loading of a file, or a fast path's plan that has no earlier step."""
    name = frame.f_code.co_name
    if name == "compute" and module.startswith("stoker."):
        return getattr(frame.f_locals.get("self"), "parent", True) is None
    return name == "load" and module == "PIL.ImageFile"
