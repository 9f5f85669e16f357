"""Counting the samples in a small Stream's shards, so that it can be split evenly."""

import weakref
from typing import Any

from stoker._inspect.objects import is_a
from stoker._rng.generators import globals_preserved
from stoker._sampling.reader import Reader
from stoker._sampling.shard_reader import Failed
from stoker._sampling.stream import IndexedStream, Stream
from stoker._sampling.whole_shards import alone

# All readers must come to the same answer, so none of these limits is a time.
_MOST_SHARDS_A_RANK = 31  # Among more, the differences between shards even out.
_MOST_BYTES = 32 << 20
_BYTES_A_SAMPLE = 512
_counted: "weakref.WeakKeyDictionary[Stream, tuple[int, ...]]" = weakref.WeakKeyDictionary()


def sizes_of(stream: Stream, world: int) -> tuple[int, ...]:
    """The samples in each shard; or nothing, if it would take too much reading to find out."""
    if isinstance(stream, IndexedStream):
        return (len(stream.dataset),)
    if len(stream.shards) > _MOST_SHARDS_A_RANK * world:
        return ()
    if stream not in _counted:
        with globals_preserved():
            _counted[stream] = _count(stream, Reader(world=world))
    return _counted[stream]


def _count(stream: Stream, reader: Reader) -> tuple[int, ...]:
    """Each shard adds its part of the limit, so a large stream is known by its first samples."""
    sizes, room = [], 0
    for shard in stream.shards:
        room += _MOST_BYTES // len(stream.shards)
        size, left, has_failed = _count_shard(stream, shard, reader, room)
        if has_failed:  # The other readers may have had more luck.
            size, left = max((size, left), _count_shard(stream, shard, reader, room)[:2])
        if (room := left) < 0:
            return ()
        sizes.append(size)
    return tuple(sizes)


def _count_shard(stream: Stream, shard: Any, reader: Reader, room: int) -> tuple[int, int, bool]:
    size, sample = 0, None
    for size, sample in alone(enumerate(stream._samples(shard), 1), reader):  # noqa: B007
        if (room := room - _BYTES_A_SAMPLE - _weight(sample)) < 0:
            break
    return size, room, type(sample) is Failed and sample.ends_shard


def _weight(value: Any, depth: int = 3) -> int:
    """About its bytes, which stand for the work of making it."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, dict | list | tuple):
        parts = list(value.values()) if isinstance(value, dict) else value
        some = parts[:16] if depth else ()
        return 8 * len(parts) + sum(_weight(one, depth - 1) for one in some)
    if is_a(value, "torch", "Tensor"):
        return value.numel() * value.element_size()
    if is_a(value, "numpy", "ndarray"):
        return value.nbytes
    return 3 * value.width * value.height if is_a(value, "PIL.Image", "Image") else 0
