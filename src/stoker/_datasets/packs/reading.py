"""The parallel reading of a dataset into frames, which are batches as a draft journals them."""

import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any, Literal

import torch
from torch.utils.data import Dataset, IterableDataset

from stoker._datasets.fingerprint.draw_watch import DrawWatch, drawing
from stoker._datasets.packs.draft import make_frame
from stoker._datasets.packs.plain import to_plain
from stoker._loader.data_loader import DataLoader
from stoker._rng import reseeds
from stoker._util.errors import warn

Frames = Generator[bytes, None, None]
Workers = int | Literal["auto"]

_FRAME_BYTES = 1 << 21
_FRAME_SECONDS = 0.25  # A kill loses the frames in flight, and the progress bar moves by frames.
_MOST_SAMPLES = 1024
_WATCHED_READS = 4


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(type(dataset), "__getitem__") and hasattr(type(dataset), "__len__")
    return isinstance(dataset, IterableDataset) or not indexed


class DatasetToPack(Dataset[Any]):
    """A wrapper that converts each sample at once, so that a dataset may reuse its buffer.

    The loader's errors show this class's name.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._watched = 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        read = self._watch if self._watched < _WATCHED_READS else self.dataset.__getitem__
        return to_plain(read(index), f"dataset[{index}]")

    def _watch(self, index: int) -> Any:
        self._watched += 1
        generators = DrawWatch(self.dataset)
        mark, before = reseeds.mark(), generators.states()
        sample = self.dataset[index]
        moved = generators.moved_since(before)
        if moved and not reseeds.any_since(mark):  # Else the loader began another batch.
            self._watched = _WATCHED_READS
            warn(
                f"pack: {type(self.dataset).__name__} {drawing(moved)}, and the pack keeps one "
                "draw for good. Move augmentation into Packed(..., transform=)."
            )
        return sample


class _GrowingBatchSampler:
    """A batch sampler whose batches grow while their frames stay small and quick."""

    def __init__(self, start: int, stop: int, least: int) -> None:
        self._start, self._stop, self._least = start, stop, least
        self.size, self._since = least, time.monotonic()

    def __iter__(self) -> Iterator[list[int]]:
        start = self._start
        while start < self._stop:
            stop = min(start + self.size, self._stop)
            yield list(range(start, stop))
            start = stop

    def note(self, samples: int, frame_bytes: int) -> None:
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        room = min(2.0, _FRAME_BYTES / frame_bytes, _FRAME_SECONDS / max(seconds, 1e-6))
        self.size = max(self._least, min(int(samples * room), _MOST_SAMPLES))


def _frame(samples: list[Any]) -> tuple[int, bytes]:
    return len(samples), make_frame(samples)


def frames(dataset: Any, start: int, num_workers: Workers, threads: int) -> Frames:
    """The samples from `start` on, in order."""
    if start == len(dataset):
        return
    batches = _GrowingBatchSampler(start, len(dataset), threads)
    with DataLoader(
        DatasetToPack(dataset),
        batch_sampler=batches,
        collate_fn=_frame,
        num_workers=num_workers,
        threads=threads,
        generator=torch.Generator().manual_seed(torch.initial_seed()),  # not the caller's stream
    ) as loader:
        for count, frame in loader:
            batches.note(count, len(frame))
            yield frame


def stream_frames(samples: Any) -> Frames:
    """A stream is read in this process, as only it knows how it would be split."""
    batches = _GrowingBatchSampler(0, 0, 1)
    plain = (to_plain(sample, f"dataset[{n}]") for n, sample in enumerate(samples))
    while batch := list(itertools.islice(plain, batches.size)):
        yield (frame := make_frame(batch))
        batches.note(len(batch), len(frame))
