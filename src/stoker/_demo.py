"""`stoker demo`: races torch's DataLoader against stoker's on images that it writes itself."""

import argparse
import importlib.util
import itertools
import mmap
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from tqdm import tqdm

import stoker

_ROUNDS = 3
_BATCH_SIZE = 64
_STORED_SIDE = 256
_CROP_SIDE = 224
_BATCH_BYTES = _BATCH_SIZE * 3 * _CROP_SIDE**2 * 4
# Decoding bounds the first job, and moving batches between processes the second.
_JOBS = {"JPEG files": ".jpg", "decoded .npy": ".npy"}


class _Images(torch.utils.data.Dataset):
    """An ordinary image dataset. The crop follows from the index, so batches can be compared."""

    def __init__(self, paths: list[Path], length: int) -> None:
        self.paths = paths
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        from PIL import Image

        path = self.paths[index % len(self.paths)]
        pixels = np.load(path) if path.suffix == ".npy" else np.array(Image.open(path))
        corner = index % (_STORED_SIDE - _CROP_SIDE)
        crop = pixels[corner : corner + _CROP_SIDE, corner : corner + _CROP_SIDE]
        return torch.from_numpy(crop).permute(2, 0, 1).contiguous().float().div_(255), index


class _Epoch(NamedTuple):
    images_a_second: float
    first_batch_seconds: float


def _write_images(folder: Path, count: int) -> None:
    from PIL import Image

    rng, size = np.random.default_rng(0), (_STORED_SIDE, _STORED_SIDE)
    for number in tqdm(range(count), "writing images", leave=False):
        # Smooth colour plus grain compresses about as a photograph does.
        coarse = Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))
        pixels = (smooth + rng.integers(-16, 17, (*size, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)
        np.save(folder / f"{number}.npy", pixels)


def _loaders(dataset: _Images, workers: dict[str, int]) -> dict[str, Any]:
    classes = {"torch": torch.utils.data.DataLoader, "stoker": stoker.DataLoader}
    return {
        name: loader_class(
            dataset,
            batch_size=_BATCH_SIZE,
            shuffle=True,
            num_workers=workers[name],
            generator=torch.Generator().manual_seed(0),
        )
        for name, loader_class in classes.items()
    }


def _require_same_batches(loaders: dict[str, Any]) -> None:
    pairs = itertools.zip_longest(loaders["torch"], loaders["stoker"], fillvalue=())
    for number, (theirs, ours) in enumerate(pairs):
        if len(theirs) != len(ours) or not all(map(np.array_equal, theirs, ours)):
            raise stoker.StokerError(f"batch {number} differs from torch's; this is a bug")


def _time_epoch(loader: Iterable[Any]) -> _Epoch:
    count, first, start = 0, 0.0, time.perf_counter()
    for images, _ in loader:
        # Read every page, as a copy to a device would.
        images.numpy().ravel()[:: mmap.PAGESIZE // images.element_size()].sum()
        first = first or time.perf_counter() - start
        count += len(images)
    return _Epoch(count / (time.perf_counter() - start), first)


def _race(
    job: str, paths: list[Path], workers: dict[str, int], seconds: float
) -> dict[str, _Epoch]:
    """Each loader's median epoch, from rounds that take about `seconds` in all."""
    with tqdm(desc=job, total=1 + 2 * _ROUNDS, unit="epoch", leave=False) as progress:
        dataset = _Images(paths, 2 * len(paths))
        loaders = _loaders(dataset, workers)
        start = time.perf_counter()
        _require_same_batches(loaders)
        progress.update()
        # That check cost what one round of its length costs, which sizes the real rounds.
        scale = seconds / _ROUNDS / (time.perf_counter() - start)
        dataset.length = max(dataset.length, int(dataset.length * scale))
        epochs: dict[str, list[_Epoch]] = {name: [] for name in loaders}
        for number in range(_ROUNDS):
            for name in sorted(loaders, reverse=number % 2 == 1):
                epochs[name].append(_time_epoch(loaders[name]))
                progress.update()
    loaders["stoker"].close()
    return {
        name: _Epoch(*map(statistics.median, zip(*runs, strict=True)))
        for name, runs in epochs.items()
    }


def _table(results: dict[str, dict[str, _Epoch]], workers: dict[str, int]) -> str:
    row = "{:<14}{:<8}{:>8}{:>10}{:>13}{:>8}".format
    lines = [row("images", "loader", "workers", "images/s", "first batch", "speed")]
    for job, epochs in results.items():
        for name, (rate, first) in epochs.items():
            speed = f"{rate / epochs['torch'].images_a_second:.2f}x"
            lines.append(row(job, name, workers[name], f"{rate:,.0f}", f"{first:.2f} s", speed))
    return "\n".join(lines)


def _stock_fits_in_shm(workers: int) -> bool:
    """Containers often have 64 MB there, and torch's workers then die of a bus error."""
    needed = (2 * workers + 2) * _BATCH_BYTES
    return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free >= needed


def _usable_cores() -> int:
    if hasattr(psutil.Process, "cpu_affinity"):
        return len(psutil.Process().cpu_affinity())
    return os.cpu_count() or 1


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="stoker demo",
        description="Race torch's DataLoader against stoker's on images in a temporary folder.",
    )
    add = parser.add_argument
    add("--images", type=int, default=512, help="how many to write, 230 kB each (default: 512)")
    add("--seconds", type=int, default=45, help="about how long to race (default: 45)")
    add("--workers", type=int, default=min(_usable_cores(), 4), help="default: one a core, up to 4")
    options = parser.parse_args(arguments)
    for name, most in (("images", 20_000), ("seconds", 3600), ("workers", 64)):
        if not 1 <= getattr(options, name) <= most:
            parser.error(f"--{name} must be between 1 and {most}")
    return options


def main(arguments: Sequence[str]) -> int:
    """Run the demo and return its exit status."""
    options = _parse(arguments)
    if importlib.util.find_spec("PIL") is None:
        raise stoker.StokerError("writing the images needs Pillow: pip install pillow")
    workers = {"torch": options.workers, "stoker": options.workers}
    if not _stock_fits_in_shm(options.workers):
        workers["torch"] = 0
        print("/dev/shm is too small for torch's workers, so torch runs without them.\n")
    seconds = options.seconds / len(_JOBS)
    with tempfile.TemporaryDirectory(prefix="stoker-demo-") as name:
        _write_images(Path(name), options.images)
        results = {
            job: _race(job, sorted(Path(name).glob(f"*{suffix}")), workers, seconds)
            for job, suffix in _JOBS.items()
        }
    print(_table(results, workers))
    print(
        f"\nMedians of {_ROUNDS} interleaved epochs with their start-up, in batches of "
        f"{_BATCH_SIZE} {_CROP_SIDE}x{_CROP_SIDE} float images.\n"
        "Both loaders gave the same batches in the same order. To switch, change one import:\n\n"
        "    from stoker import DataLoader"
    )
    return 0
