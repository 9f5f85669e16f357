"""Plans: operations that are noted, and later computed for only the pixels that are kept.

Pixels are arrays of bytes, of the shape (height, width, channels).
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker._native import native
from stoker._speedups.runtime.paths import FastPath

Size = tuple[int, int]  # Width and height.
Box = tuple[int, int, int, int]  # Left, top, right and bottom.
Call = Callable[..., Any]


class Unsupported(Exception):
    """The error for a plan that the native core cannot finish. Its argument is the reason."""


class Plan:
    """How to get some pixels. A plan never changes, so images can share one."""

    size: Size
    channels: int
    paths: tuple[FastPath, ...]  # That computing it relies on.
    parent: "Plan | None" = None
    call: Any = None  # The library's own way to the result, from its result for any parent.
    steps = 0
    blank: Any = None  # The library's note of what the bytes mean, if they are not grey or RGB.

    def pixels(self, box: Box) -> np.ndarray:
        """The part in `box`, not to be written to. One channel may stand for several equal ones."""
        raise NotImplementedError


class Stored(Plan):
    """Pixels that are at hand, in an array that nobody writes to."""

    def __init__(self, array: np.ndarray, paths: tuple[FastPath, ...] = ()) -> None:
        height, width, self.channels = array.shape
        self.array, self.size, self.paths = array, (width, height), paths

    def pixels(self, box: Box) -> np.ndarray:
        return self.array[box[1] : box[3], box[0] : box[2]]


class Step(Plan):
    """A plan that is made from another."""

    parent: Plan

    def __init__(self, parent: Plan, call: Call, channels: int, size: Size) -> None:
        self.parent, self.call, self.channels, self.size = parent, call, channels, size
        self.paths, self.steps, self.blank = parent.paths, parent.steps + 1, parent.blank


class Converted(Step):
    """The parent's first channels; or for a parent with one, each value's entry in `tables`."""

    def __init__(self, parent: Plan, call: Call, channels: int, tables: bytes = b"") -> None:
        super().__init__(parent, call, channels, parent.size)
        self._tables, self.blank = tables, None

    def pixels(self, box: Box) -> np.ndarray:
        pixels = self.parent.pixels(box)[:, :, : self.channels]
        return native.replace_values(pixels, self._tables) if self._tables else pixels


class Cropped(Step):
    """A box of the parent. What lies outside the parent has the colour `fill`."""

    def __init__(self, parent: Plan, call: Call, box: Box, fill: tuple[int, ...] = (0,)) -> None:
        super().__init__(parent, call, parent.channels, (box[2] - box[0], box[3] - box[1]))
        self.box, self.fill = box, fill

    def pixels(self, box: Box) -> np.ndarray:
        (x, y), (width, height) = self.box[:2], self.parent.size
        left, top, right, bottom = wanted = box[0] + x, box[1] + y, box[2] + x, box[3] + y
        if left >= 0 and top >= 0 and right <= width and bottom <= height:
            return self.parent.pixels(wanted)
        padded = np.zeros((bottom - top, right - left, self.channels), np.uint8)
        if any(self.fill):
            padded[:] = self.fill
        x0, y0, x1, y1 = inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if x0 < x1 and y0 < y1:
            padded[y0 - top : y1 - top, x0 - left : x1 - left] = self.parent.pixels(inside)
        return padded


class Picked(Step):
    """Some of the parent's columns and rows, each any number of times."""

    def __init__(self, parent: Plan, call: Call, columns: np.ndarray, rows: np.ndarray) -> None:
        super().__init__(parent, call, parent.channels, (len(columns), len(rows)))
        self._columns, self._rows = columns, rows

    def pixels(self, box: Box) -> np.ndarray:
        rows, columns = self._rows[box[1] : box[3]], self._columns[box[0] : box[2]]
        left, top, right, bottom = self._reach(columns, rows)
        pixels = self.parent.pixels((left, top, right, bottom))
        return pixels.take(rows - top if top else rows, 0).take(
            columns - left if left else columns, 1
        )

    def _reach(self, columns: np.ndarray, rows: np.ndarray) -> Box:
        """A box of the parent that holds these, which are in order."""
        return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


class Padded(Picked):
    """The parent with a border of its own pixels, as a mode of `np.pad` chooses them."""

    def __init__(self, parent: Plan, call: Call, border: Box, mode: Any) -> None:
        columns, rows = (_padded_places(parent.size[n], *border[n::2], mode) for n in (0, 1))
        super().__init__(parent, call, columns, rows)

    def _reach(self, columns: np.ndarray, rows: np.ndarray) -> Box:
        return 0, 0, *self.parent.size


@functools.lru_cache(maxsize=256)
def _padded_places(length: int, before: int, after: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(length), (before, after), mode)


class Transposed(Step):
    """The parent with its columns reversed, its rows reversed, and the two swapped, as asked."""

    def __init__(self, parent: Plan, call: Call, moves: tuple[bool, bool, bool]) -> None:
        self._moves = moves
        super().__init__(
            parent, call, parent.channels, parent.size[::-1] if moves[2] else parent.size
        )

    def pixels(self, box: Box) -> np.ndarray:
        mirrors, flips, swaps = self._moves
        left, top, right, bottom = (box[1], box[0], box[3], box[2]) if swaps else box
        width, height = self.parent.size
        if mirrors:
            left, right = width - right, width - left
        if flips:
            top, bottom = height - bottom, height - top
        pixels = self.parent.pixels((left, top, right, bottom))
        pixels = pixels[:: -1 if flips else 1, :: -1 if mirrors else 1]
        return pixels.swapaxes(0, 1) if swaps else pixels


class Costly(Plan):
    """A plan that keeps its result. Asked for a second part, it computes the whole."""

    _kept: tuple[Box, np.ndarray] | None = None
    _is_reused = False  # On the class: whether the last of its kind was asked twice.

    def compute(self, box: Box) -> np.ndarray:
        raise NotImplementedError

    def pixels(self, box: Box) -> np.ndarray:
        kind, kept = type(self), self._kept
        expects_more, kind._is_reused = kind._is_reused or kept is not None, kept is not None
        if kept is None or not contains(kept[0], box):
            held = (0, 0, *self.size) if expects_more else box
            kept = self._kept = held, self.compute(held)
        (left, top, _, _), pixels = kept
        return pixels[box[1] - top : box[3] - top, box[0] - left : box[2] - left]


def contains(outer: Box, box: Box) -> bool:
    return outer[0] <= box[0] and outer[1] <= box[1] and outer[2] >= box[2] and outer[3] >= box[3]


def noise(channels: int, height: int = 23, width: int = 37, seed: int = 0) -> np.ndarray:
    """Made-up pixels for a self-test."""
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), dtype=np.uint8)
