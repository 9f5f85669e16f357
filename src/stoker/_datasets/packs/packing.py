"""`pack`: the function that turns a dataset into a few large shards."""

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from stoker._datasets.fingerprint.code_digest import code_digest
from stoker._datasets.fingerprint.sources import Survey
from stoker._datasets.keys import is_stream
from stoker._datasets.packs import manifest, publishing
from stoker._datasets.packs.columns import pyarrow
from stoker._datasets.packs.draft import Draft
from stoker._datasets.packs.object_store import ObjectStore, locate
from stoker._datasets.packs.packed import Packed
from stoker._datasets.packs.reading import ProgressBar, Reading, Workers
from stoker._datasets.packs.staleness import can_resume, existing
from stoker._system.places import own_folder, remove
from stoker._util.errors import StokerError


def pack(
    dataset: Any, path: str | os.PathLike[str], *, num_workers: Workers = "auto", threads: int = 1
) -> Packed:
    """Write every sample of `dataset` to the folder or URL `path`, and return the open pack.

    An interrupted call resumes. The pack appears only when it is whole, and a call that
    finds this dataset's pack there does nothing, so every rank and every run may make it.
    It raises if the dataset's code, data or files now give other samples than the pack holds.
    """
    pyarrow()
    if is_stream(dataset) and not hasattr(dataset, "__iter__"):
        raise StokerError(
            f"pack needs a dataset with __getitem__ and __len__, or an iterable, "
            f"and {type(dataset).__name__} is neither"
        )
    place, is_url = locate(path)
    store = ObjectStore(place) if is_url else None
    if not is_stream(dataset):
        len(dataset)  # What this loads and keeps belongs in the survey.
    reading = Reading(dataset, Survey(dataset), num_workers, threads)
    if _is_done(place, store):
        return existing(reading, place)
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
                return existing(reading, place)
            publishing.make_way(place, folder, is_url)
            draft = Draft(folder)
            held.callback(draft.remove_if_empty)
            if store is not None:  # Better now than after hours of reading.
                publishing.check_upload(draft, store, "shard-00000.arrow")
        _fill(draft, reading, place)
        with _writing(place):
            files = [*(shard.file for shard in draft.finish().shards), manifest.SOURCES]
            if store is None:
                publishing.move(draft, place, files)
            else:
                publishing.upload(draft, store, ProgressBar(files, desc="upload"))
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
            remove(lock.lock_file)
        lock.release()


def _fill(draft: Draft, reading: Reading, place: str) -> None:
    dataset, survey = reading.dataset, reading.survey
    length = None if is_stream(dataset) else len(dataset)
    about = {"length": length, "code": code_digest(dataset)}
    with _writing(place):
        if not can_resume(draft, reading, length):
            draft.restart()
            survey.save(draft.sources)
        draft.describe(about)
    bar = ProgressBar(desc="pack", total=length, initial=draft.samples, unit=" samples", miniters=1)
    with bar, contextlib.closing(reading.frames(range(draft.samples, length or 0))) as source:
        for frame, lines in source:
            with _writing(place):
                bar.update(draft.add(frame, lines))
    survey.settle(dataset)
    with _writing(place), open(draft.sources, "rb") as record:
        survey.save(draft.sources, itertools.islice(record, 1, None))
