"""The demo's two parts: comparing both loaders' batches, and timing their epochs."""

import contextlib
import itertools
import mmap
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import stoker

ROUNDS = 3


class Speed(NamedTuple):
    """Of one epoch, or the medians of several."""

    pictures_a_second: float
    first_batch_seconds: float


@contextlib.contextmanager
def both_loaders(
    dataset: Any, batch_size: int, workers: dict[str, int]
) -> Iterator[dict[str, Any]]:
    classes = {"torch": torch.utils.data.DataLoader, "stoker": stoker.DataLoader}
    loaders: dict[str, Any] = {
        name: loader_class(
            dataset,
            batch_size=batch_size,
            shuffle=True,
            num_workers=workers[name],
            generator=torch.Generator().manual_seed(0),
        )
        for name, loader_class in classes.items()
    }
    with contextlib.closing(loaders["stoker"]):
        yield loaders


def compare(loaders: dict[str, Any]) -> int:
    """Raise unless an epoch of each has the same bits. Returns the number of values compared."""
    count = 0
    pairs: Any = itertools.zip_longest(loaders["torch"], loaders["stoker"], fillvalue=())
    with tqdm(pairs, "comparing", len(loaders["torch"]), leave=False, disable=None) as progress:
        for number, (theirs, ours) in enumerate(progress):
            if list(map(_bits, theirs)) != list(map(_bits, ours)):
                raise stoker.StokerError(f"batch {number} differs from torch's; this is a bug")
            count += ours[0].numel()
    return count


def _bits(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.numpy().tobytes()


def _time_epoch(loader: Iterable[Any]) -> Speed:
    count, first, start = 0, 0.0, time.perf_counter()
    for images, _ in loader:
        # Read every page, as a copy to a device would.
        images.numpy().ravel()[:: mmap.PAGESIZE // images.element_size()].sum()
        first = first or time.perf_counter() - start
        count += len(images)
    return Speed(count / (time.perf_counter() - start), first)


def race(loaders: dict[str, Any]) -> dict[str, Speed]:
    """The loaders take turns at going first, so that a busy moment hurts both alike."""
    epochs: dict[str, list[Speed]] = {name: [] for name in loaders}
    turns = [name for n in range(ROUNDS) for name in sorted(loaders, reverse=n % 2 == 1)]
    for name in tqdm(turns, "racing", unit="epoch", leave=False, disable=None):
        epochs[name].append(_time_epoch(loaders[name]))
    return {
        name: Speed(*map(statistics.median, zip(*runs, strict=True)))
        for name, runs in epochs.items()
    }
