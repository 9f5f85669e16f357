"""`pack`: the function that turns a dataset into a few large shards."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import xxhash
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from stoker._datasets.fingerprint.code_digest import code_digest, is_same_code, unproven
from stoker._datasets.fingerprint.probe import first_difference, probe, spread
from stoker._datasets.fingerprint.sample_digest import sample_digest
from stoker._datasets.packs import manifest, publishing
from stoker._datasets.packs.columns import pyarrow
from stoker._datasets.packs.draft import Draft
from stoker._datasets.packs.object_store import ObjectStore, locate
from stoker._datasets.packs.packed import Packed
from stoker._datasets.packs.plain import as_stored
from stoker._datasets.packs.reading import Workers, frames, is_stream, stream_frames
from stoker._system.places import own_folder
from stoker._util.errors import StokerError, warn


class _ProgressBar(tqdm):
    """A tqdm without its monitor thread, which forks would cross, or its lock in /dev/shm."""

    monitor_interval = 0
    _lock = threading.RLock()


def pack(
    dataset: Any, path: str | os.PathLike[str], *, num_workers: Workers = "auto", threads: int = 1
) -> Packed:
    """Write every sample of `dataset` to the folder or URL `path`, and return the open pack.

    An interrupted call resumes. The pack appears only when it is whole, and a call that
    finds this dataset's pack there does nothing, so every rank and every run may make it.
    """
    pyarrow()
    if is_stream(dataset) and not hasattr(dataset, "__iter__"):
        raise StokerError(
            f"pack needs a dataset with __getitem__ and __len__, or an iterable, "
            f"and {type(dataset).__name__} is neither"
        )
    place, is_url = locate(path)
    store = ObjectStore(place) if is_url else None
    if _is_done(place, store):
        return _existing(dataset, place)
    with contextlib.ExitStack() as held:
        with _writing(place):
            if store is None:
                os.makedirs(os.path.dirname(place), exist_ok=True)
                folder = manifest.draft_folder(place)
            else:
                name = xxhash.xxh3_64_hexdigest(os.fsencode(place))
                folder = os.path.join(own_folder("drafts"), name)
            held.enter_context(_only_writer(folder, place))
            if _is_done(place, store):
                return _existing(dataset, place)
            publishing.make_way(place, folder, is_url)
            draft = Draft(folder)
            held.callback(draft.remove_if_empty)
            if store is not None:  # Better now than after hours of reading.
                publishing.check_upload(draft, store, "shard-00000.arrow")
        _fill(draft, dataset, num_workers, threads, place)
        with _writing(place):
            shards = [shard.file for shard in draft.finish().shards]
            if store is None:
                publishing.move(draft, place, shards)
            else:
                publishing.upload(draft, store, _ProgressBar(shards, desc="upload"))
    return Packed(place)


@contextlib.contextmanager
def _writing(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StokerError(f"cannot write the pack at {place}: {error}") from error


def _is_done(place: str, store: ObjectStore | None) -> bool:
    if store is None:
        return os.path.exists(os.path.join(place, manifest.NAME))
    return store.has(manifest.NAME)


@contextlib.contextmanager
def _only_writer(folder: str, place: str) -> Iterator[None]:
    lock = FileLock(folder + publishing.LOCK_ENDING)
    try:
        lock.acquire(timeout=10)
    except Timeout:
        print(f"pack: waiting for another process that is writing {place}", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        if not os.path.exists(folder):
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)
        lock.release()


def _existing(dataset: Any, place: str) -> Packed:
    packed = Packed(place)
    if not is_stream(dataset) and len(dataset) != len(packed):
        difference = f"it has {len(packed):,} samples, not {len(dataset):,}"
    elif (same_code := is_same_code(packed._manifest.code, dataset)) is False:
        difference = "other code made it"
    else:
        difference = _difference(dataset, len(packed), packed.__getitem__, not same_code)
        if not (difference or same_code) and len(compared := spread(len(packed))) < len(packed):
            warn(unproven(f"The pack at {place}", len(compared)))
    if difference:
        raise StokerError(
            f"{place} holds the pack of another dataset ({difference}): "
            "remove it or choose another path"
        )
    return packed


def _difference(dataset: Any, count: int, stored: Callable[[int], Any], many: bool = False) -> str:
    """How the first `count` samples differ from the stored ones, going by a few or by `many`."""
    if is_stream(dataset):
        first = itertools.islice(dataset, len(spread(count)) if many else min(count, 8))
        digests = {index: sample_digest(as_stored(sample)) for index, sample in enumerate(first)}
    else:
        findings = probe(dataset, count, as_stored)
        digests = findings.digests
        if many and not findings.randomness:
            index = first_difference(dataset, spread(count), as_stored, stored)
            if index is not None:
                return f"sample {index} differs"
    changed = [index for index, digest in digests.items() if sample_digest(stored(index)) != digest]
    return f"sample {changed[0]} differs" if changed else ""


def _fill(draft: Draft, dataset: Any, num_workers: Workers, threads: int, place: str) -> None:
    length = None if is_stream(dataset) else len(dataset)
    about = {"length": length, "code": code_digest(dataset)}
    with _writing(place):
        if not _can_resume(draft, dataset, about):
            draft.restart()
        draft.describe(about)
    if length is None:
        source = stream_frames(dataset)
    else:
        source = frames(dataset, draft.samples, num_workers, threads)
    bar = _ProgressBar(
        desc="pack", total=length, initial=draft.samples, unit=" samples", miniters=1
    )
    with bar, contextlib.closing(source):
        for frame in source:
            with _writing(place):
                bar.update(draft.add(frame))


def _can_resume(draft: Draft, dataset: Any, about: dict[str, Any]) -> bool:
    if not draft.samples or about["length"] is None:  # A stream may not repeat its order.
        return False
    same_code = is_same_code(draft.about["code"], dataset)
    if draft.about["length"] != about["length"]:
        difference = "its length differs"
    else:
        difference = _difference(dataset, draft.samples, draft.sample, same_code is None)
    if difference:
        warn(f"pack: {draft.folder} was left by another dataset ({difference}). Starting anew.")
    elif same_code is False:  # Often the fix for what stopped the last attempt.
        warn(
            f"pack: the dataset's code has changed, but the samples compared have not, so the "
            f"first {draft.samples:,} are kept. To read them again, remove {draft.folder}."
        )
    return not difference
