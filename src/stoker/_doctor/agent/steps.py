"""Measures a batch, and notices steps that take a batch from each of several loaders."""

import math
import weakref
from typing import Any

from stoker._inspect.footprint import payload
from stoker._inspect.objects import is_a
from stoker._inspect.walk import walk

_MOST_KINDS = 16


def tensors_in(batch: Any) -> list[Any]:
    """Return the first tensors of a batch, leaving out nested ones, which have no shape."""
    values = (node.value for node in walk({"batch": batch}, budget=32, share=8))
    return [one for one in values if is_a(one, "torch", "Tensor") and not one.is_nested]


def batch_bytes(batch: Any) -> int:
    total = 0.0
    for _, value, weight in walk({"batch": batch}, budget=200, share=8, atoms=True):
        if is_a(value, "torch", "Tensor"):
            total += weight * value.numel() * value.element_size()
        else:
            total += weight * payload(value)[1]
    return int(total)


def batch_length(batch: Any, batch_size: int | None) -> int:
    """The samples in a batch: its first tensor's rows, unless the loader says that it has fewer."""
    rows = next((len(one) for one in tensors_in(batch) if one.ndim), batch_size or 1)
    return min(rows, batch_size or rows)


def picture_pixels(batch: Any) -> int:
    """The pixels of one picture, in the batch's largest tensor that could hold pictures."""
    shapes = [tensor.shape for tensor in tensors_in(batch)]
    return max((math.prod(sorted(shape[-3:])[1:]) for shape in shapes if len(shape) > 2), default=0)


def first_part(batch: Any) -> "weakref.ref[Any] | None":
    """Return a way to tell whether a batch is still alive."""
    for _ in range(4):
        if type(batch) in (list, tuple, dict) and batch:
            batch = next(iter(batch.values() if type(batch) is dict else batch))
    return weakref.ref(batch) if type(batch).__weakrefoffset__ else None


class Rounds:
    """A round is the loaders that are asked before any of them is asked again."""

    def __init__(self) -> None:
        self._pauses: dict[int, float] = {}
        self._batches: list[weakref.ref[Any]] = []
        self._counts: dict[tuple[int, ...], list[int]] = {}

    def ask(self, loader: int, pause: float) -> None:
        """Note a request, which came `pause` seconds after the last batch."""
        if loader in self._pauses:
            if len(self._pauses) > 1:
                self._close()
            self._pauses, self._batches = {}, []
        self._pauses[loader] = pause

    def hold(self, batch: Any) -> None:
        if part := first_part(batch):
            self._batches.append(part)

    def take(self) -> list[tuple[tuple[int, ...], int, int]]:
        """Return each order of loaders, its rounds, and how many of those were one step."""
        counts, self._counts = self._counts, {}
        return [(order, rounds, together) for order, (rounds, together) in counts.items()]

    def _close(self) -> None:
        order, pauses = list(self._pauses), list(self._pauses.values())
        step = max(pauses)
        # Batches that were copied to a device at once are gone, but were asked for in a burst.
        burst = step > 0.002 and step > 3 * (sum(pauses) - step)
        held = sum(batch() is not None for batch in self._batches) >= 0.75 * len(order)
        first = pauses.index(step) if burst else 0
        key = tuple(order[first:] + order[:first])
        if key in self._counts or len(self._counts) < _MOST_KINDS:
            counts = self._counts.setdefault(key, [0, 0])
            counts[0] += 1
            counts[1] += burst or held
