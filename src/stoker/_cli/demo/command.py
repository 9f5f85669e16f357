"""The command line of `stoker demo`, and what it prints."""

import argparse
import importlib.util
import os
import shutil
import tempfile
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker import StokerError
from stoker._cli.demo import race
from stoker._system.host import usable_cores

_BATCH_SIZE = 64
_BATCH_BYTES = _BATCH_SIZE * 3 * 224**2 * 4
_LEAST_BATCHES = 4  # For each worker in an epoch. Slow pictures get smaller batches instead.
_MOST_NAMED = 5  # Unreadable files.


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="stoker demo",
        description="Race torch's DataLoader against stoker's on an ImageFolder with the usual "
        "training recipe, and compare their pixels.",
    )
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help="your own pictures, at any depth, which are only read (default: made-up JPEG files)",
    )
    add("--images", type=int, default=512, help="how many to use at most (default: 512)")
    add("--seconds", type=int, default=45, help="about how long to race (default: 45)")
    add("--workers", type=int, default=min(usable_cores(), 4), help="default: one a core, up to 4")
    options = parser.parse_args(arguments)
    for name, most in (("images", 20_000), ("seconds", 3600), ("workers", 64)):
        if not 1 <= getattr(options, name) <= most:
            parser.error(f"--{name} must be between 1 and {most}")
    return options


def _stock_fits_in_shm(workers: int) -> bool:
    """Containers often have 64 MB there, and torch's workers then die of a bus error."""
    needed = (2 * workers + 2) * _BATCH_BYTES
    return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free >= needed


def _say(text: str) -> None:
    print(textwrap.fill(text, 96, break_long_words=False, break_on_hyphens=False), flush=True)


def _print_unreadable(errors: dict[str, str]) -> None:
    print(f"\nLeft out, because Pillow cannot read them: {len(errors):,}")
    for path in sorted(errors)[:_MOST_NAMED]:
        print(f"  {path}: {errors[path]}".encode(errors="replace").decode())
    if len(errors) > _MOST_NAMED:
        print(f"  and {len(errors) - _MOST_NAMED:,} more")


def _print_speeds(speeds: dict[str, race.Speed], workers: dict[str, int]) -> None:
    row = "{:<8}{:>8}{:>12}{:>13}{:>8}".format
    print("\n" + row("loader", "workers", "pictures/s", "first batch", "speed"))
    for name, (rate, first) in speeds.items():
        speed = f"{rate / speeds['torch'].pictures_a_second:.2f}x"
        print(row(name, workers[name], f"{rate:,.{int(rate < 100)}f}", f"{first:.2f} s", speed))
    print()


def _print_paths(stats: Any) -> None:
    def shares(counts: dict[str, int]) -> str:
        ordered = sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))
        return ", ".join(f"{name} ({100 * n / stats.samples:.3g}%)" for name, n in ordered)

    _say(f"Native paths taken: {shares(stats.speedups) or 'none'}.")
    if stats.slow_paths:
        _say(f"Left to the libraries: {shares(stats.slow_paths)}.")


def _run(folder: Path, options: argparse.Namespace) -> None:
    from stoker._cli.demo import pictures  # It needs the demo extra.

    if options.folder is None:
        pictures.write(folder, options.images)
    chosen = pictures.select(folder, options.images, max(1.0, options.seconds / 5))
    count = len(chosen.paths)
    source = "made-up JPEG files" if options.folder is None else f"pictures in {folder}"
    share = f"{count:,}" if count == chosen.found else f"{count:,} of the {chosen.found:,}"
    _say(f"An ImageFolder of {share} {source}, with {pictures.RECIPE}.")
    if chosen.unreadable:
        _print_unreadable(chosen.unreadable)
    workers = {"torch": options.workers, "stoker": options.workers}
    if not _stock_fits_in_shm(options.workers):
        workers["torch"] = 0
        print("\n/dev/shm is too small for torch's workers, so torch runs without them.")

    # The recipe adds a few milliseconds to a picture's decoding.
    round_seconds, cores = options.seconds / race.ROUNDS, min(options.workers, usable_cores())
    length = int(round_seconds * cores / (1.5 * (chosen.seconds_each + 0.003)))
    batch_size = max(1, min(_BATCH_SIZE, length // (_LEAST_BATCHES * options.workers)))
    batches = max(_LEAST_BATCHES * options.workers, length // batch_size)

    seeded = pictures.Pictures(chosen.paths, count, seeded=True)
    with race.both_loaders(seeded, batch_size, workers) as loaders:
        values = race.compare(loaders)
    dataset = pictures.Pictures(chosen.paths, batches * batch_size)
    with race.both_loaders(dataset, batch_size, workers) as loaders:
        _print_speeds(race.race(loaders), workers)
        _say(
            f"These are medians of {race.ROUNDS} interleaved epochs with their start-up, each of "
            f"{batches:,} batches of {batch_size}. Every sample is read and decoded anew."
        )
        _print_paths(loaders["stoker"].stats())
    print()
    _say(
        f"The pixels are identical: given the same random draws, all {values:,} values that the "
        "two loaders made of these pictures had the same bits. To switch, change one import:"
    )
    print("\n    from stoker import DataLoader")


def main(arguments: Sequence[str]) -> int:
    """Run the demo and return its exit status."""
    options = _parse(arguments)
    if options.folder is not None and not options.folder.is_dir():
        fault = "is not a folder" if options.folder.exists() else "does not exist"
        raise StokerError(f"{options.folder} {fault}")
    if not all(map(importlib.util.find_spec, ("PIL", "torchvision"))):
        raise StokerError("the demo needs the [demo] extra: pip install pillow torchvision")
    with warnings.catch_warnings(), tempfile.TemporaryDirectory(prefix="stoker-demo-") as scratch:
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Each worker would repeat them.
        _run(options.folder or Path(scratch), options)
    return 0
