"""Guards against repeated samples: an unsharded stream, or an order that never changes."""

import pathlib
import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stoker._inspect.objects import attributes, is_a, is_library

STREAM_DIGESTS = 64

_WHOLE_BYTES = 1 << 14
_SAMPLED_ELEMENTS = 1024
_MOST_PARTS = 128
_SAMPLED_PARTS = 24
_PLAIN = frozenset({int, float, bool, complex, type(None)})


def digest(item: Any) -> int | None:
    """Return a checksum that is equal for equal items in any process, or None if unsure."""
    checksum, pending = 0, [item]
    try:
        for _ in range(_MOST_PARTS):
            checksum = zlib.crc32(_take(pending.pop(0), pending), checksum)
            if not pending:
                break
    except Exception:  # The part that cannot be read may be the one that differs.
        return None
    return checksum


def _take(value: Any, pending: list[Any]) -> bytes:
    """Return the bytes of a leaf, or queue the parts of a container."""
    kind = type(value)
    if kind in _PLAIN or issubclass(kind, pathlib.PurePath):
        return repr(value).encode()
    if kind in (str, bytes, bytearray):
        part = value[:: len(value) // _WHOLE_BYTES + 1]
        return part.encode(errors="replace") if kind is str else bytes(part)
    if issubclass(kind, dict):
        return _queue(list(dict.values(value)) if dict.__len__(value) < 4096 else None, pending)
    if issubclass(kind, (list, tuple)):
        base: Any = list if issubclass(kind, list) else tuple
        step = base.__len__(value) // _SAMPLED_PARTS + 1
        return _queue(base.__getitem__(value, slice(None, None, step)), pending)
    if is_a(value, "torch", "Tensor"):
        flat = sys.modules["torch"].Tensor.detach(value)
        if flat.dtype is sys.modules["torch"].bfloat16:
            flat = flat.view(sys.modules["torch"].int16)
        return _array_bytes(flat.numpy())
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        return _array_bytes(sys.modules["numpy"].asarray(value))
    if is_a(value, "PIL.Image", "Image"):
        fields = attributes(value)
        if fields.get("_im", fields.get("im")) is None:  # Not decoded, and not ours to decode.
            return _queue([fields["filename"]] if fields["filename"] else None, pending)
        return value.resize((32, 32), 0).tobytes()
    readable = not is_library(kind.__module__) or kind.__module__.startswith("transformers")
    return _queue(list(attributes(value).values()) or None if readable else None, pending)


def _queue(parts: Sequence[Any] | None, pending: list[Any]) -> bytes:
    if parts is None:
        raise TypeError("no content to compare")
    pending += parts
    return b"(%d" % len(parts)


def _array_bytes(array: Any) -> bytes:
    if array.dtype.hasobject:
        raise TypeError("no content to compare")
    if array.nbytes > _WHOLE_BYTES:
        array = array.flat[:: array.size // _SAMPLED_ELEMENTS | 1]
    return array.tobytes()


def are_varied(digests: Sequence[int | None]) -> bool:
    """Data of little variety looks the same in every shard."""
    return len(set(digests) - {None}) >= max(4, 0.8 * len(digests))


def are_same_items(digests: Sequence[int | None], others: Sequence[int | None]) -> bool:
    """Whether two streams begin alike or, if they are not too short to tell, in another order."""
    return digests == others or (len(digests) >= 16 and Counter(digests) == Counter(others))


def repeated_items_text(who: str) -> str:
    return (
        f"{who} yield the same items, so each sample of this IterableDataset is duplicated, once "
        "for every worker. Shard it in __iter__: with info = torch.utils.data.get_worker_info(), "
        "yield only itertools.islice(items, info.id, None, info.num_workers)."
    )


class RepeatedStream:
    """A guard that warns once, when two workers' streams begin with the same items."""

    def __init__(self) -> None:
        self._streams: dict[int, list[int | None]] = {}
        self._said = False

    def add(self, worker_id: int, digests: Sequence[int | None]) -> str | None:
        """Call once a worker has `STREAM_DIGESTS` digests or its stream ends, with all of them."""
        if self._said or not are_varied(digests):
            return None
        known = self._streams[worker_id] = [one for one in digests if one is not None]
        for worker, other in self._streams.items():
            if worker != worker_id and are_same_items(known, other):
                self._said = True
                return repeated_items_text("Workers {} and {}".format(*sorted((worker, worker_id))))
        return None


class SetEpochWatch:
    """A guard that warns once, when an epoch begins in the order of the one before it."""

    def __init__(self) -> None:
        self._begun: tuple[Any, Any] | None = None
        self._completed: tuple[Any, Any] | None = None
        self._settled = False

    def begin_epoch(self, sampler: Any) -> str | None:
        """Return the warning, if it is due. `sampler` is the `DistributedSampler`, or None."""
        self._begun = None
        if sampler is None or self._settled:
            return None
        torch, fields = sys.modules["torch"], attributes(sampler)
        # A subclass with an order of its own may not depend on the epoch at all.
        stock = type(sampler).__iter__ is torch.utils.data.DistributedSampler.__iter__
        if not (stock and fields.get("shuffle") and torch.is_grad_enabled()):
            return None
        self._begun = fields.get("seed"), fields.get("epoch")
        if self._completed is None:
            return None
        self._settled = True
        if self._begun != self._completed:
            return None
        return (
            "The DistributedSampler shuffles, but its epoch has not changed since the last pass, "
            "so every epoch repeats the same order and each rank sees the same samples. Call "
            "sampler.set_epoch(epoch) before each pass over the loader."
        )

    def end_epoch(self) -> None:
        self._completed = self._begun or self._completed
