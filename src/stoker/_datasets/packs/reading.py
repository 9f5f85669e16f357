"""The parallel reading of a dataset into frames, which are batches as a draft journals them."""

import contextlib
import itertools
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from stoker._datasets.fingerprint.draw_watch import DrawWatch, drawing
from stoker._datasets.fingerprint.opened_files import FileWatch
from stoker._datasets.fingerprint.sources import Survey, lines_of
from stoker._datasets.keys import is_stream
from stoker._datasets.packs.draft import make_frame
from stoker._datasets.packs.plain import to_plain
from stoker._loader.data_loader import DataLoader
from stoker._rng import reseeds
from stoker._sampling.reader import Reader, announcing
from stoker._sampling.stream import SplitStream
from stoker._util.errors import warn

Frames = Generator[tuple[bytes, bytes], None, None]  # each with the lines of its sources
Workers = int | Literal["auto"]

_FRAME_BYTES = 1 << 21
_FRAME_SECONDS = 0.25  # A kill loses the frames in flight, and the progress bar moves by frames.
_MOST_SAMPLES = 1024
_WATCHED_READS = 4


class ProgressBar(tqdm):
    """A tqdm without its monitor thread, which forks would cross, or its lock in /dev/shm."""

    monitor_interval = 0
    _lock = threading.RLock()


class Reading(NamedTuple):
    """A dataset, and how `pack` was told to read it."""

    dataset: Any
    survey: Survey
    num_workers: Workers
    threads: int

    def frames(self, indices: Sequence[int]) -> Frames:
        """The samples at `indices`, in order, or all those of a stream."""
        if is_stream(self.dataset):
            yield from _stream_frames(self.dataset, self.survey)
        elif indices:
            batches = _GrowingBatchSampler(indices, self.threads)
            with DataLoader(
                DatasetToPack(self.dataset),
                batch_sampler=batches,
                collate_fn=_frame,
                num_workers=self.num_workers,
                threads=self.threads,
                generator=torch.Generator().manual_seed(torch.initial_seed()),  # not the caller's
            ) as loader:
                for count, frame, lines in loader:
                    batches.note(count, len(frame))
                    yield frame, lines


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
        with FileWatch() as watch:  # An image may be read only as it is converted.
            plain = to_plain(read(index), f"dataset[{index}]")
        return plain, lines_of(index, watch)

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

    def __init__(self, indices: Sequence[int], least: int) -> None:
        self._indices, self._least = indices, least
        self.size, self._since = least, time.monotonic()

    def __iter__(self) -> Iterator[list[int]]:
        indices = iter(self._indices)
        while batch := list(itertools.islice(indices, self.size)):
            yield batch

    def note(self, samples: int, frame_bytes: int) -> None:
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        room = min(2.0, _FRAME_BYTES / frame_bytes, _FRAME_SECONDS / max(seconds, 1e-6))
        self.size = max(self._least, min(int(samples * room), _MOST_SAMPLES))


def _frame(samples: list[Any]) -> tuple[int, bytes, bytes]:
    lines = dict.fromkeys(line for _, own in samples for line in own)
    return len(samples), make_frame([plain for plain, _ in samples]), b"".join(lines)


@contextlib.contextmanager
def whole_stream(stream: Any) -> Iterator[Iterator[Any]]:
    """All of a stream's first epoch, and not the share of this rank."""
    with announcing(Reader()):  # It may hold a stream of stoker's.
        is_own = getattr(type(stream), "__iter__", None) is SplitStream.__iter__
        yield stream._stoker_open(Reader()) if is_own else iter(stream)


def _stream_frames(stream: Any, survey: Survey) -> Frames:
    """A stream is read in this process, as only it knows how it would be split.

    Its files go to `survey`, under the index -1, since any sample may draw on them.
    """
    batches = _GrowingBatchSampler((), 1)
    with contextlib.ExitStack() as held:
        with survey.watching(-1):
            samples = held.enter_context(whole_stream(stream))
        plain = (to_plain(sample, f"dataset[{n}]") for n, sample in enumerate(samples))
        while True:
            with survey.watching(-1):
                batch = list(itertools.islice(plain, batches.size))
            if not batch:
                return
            yield (frame := make_frame(batch)), b""
            batches.note(len(batch), len(frame))
