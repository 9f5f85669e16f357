"""`cached`: a dataset that reads each sample from its slow source once."""

import contextlib
import operator
import os
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import psutil
from torch.utils.data import Dataset

from stoker._datasets.caches import entry as cache_entry
from stoker._datasets.caches.location import SOURCES_ENDING, Home, named_home, reopen, unnamed_home
from stoker._datasets.caches.source import SettingsWatch, SourceReader
from stoker._datasets.fingerprint.code_digest import code_digest
from stoker._datasets.fingerprint.opened_files import FileWatch, this_thread
from stoker._datasets.fingerprint.probe import probe, varying
from stoker._datasets.fingerprint.sample_digest import sample_digest
from stoker._datasets.fingerprint.sources import UNSEEN, Survey, lines_of
from stoker._datasets.keys import is_stream, position, positions
from stoker._system import meeting
from stoker._util.errors import StokerError, warn
from stoker._util.sizes import format_bytes, parse_bytes

_ADVICE = (
    'Use DataLoader(cache="auto") instead, which keeps files and decoded images and leaves the '
    "rest random, or move the random part into cached(..., transform=), which runs on every read."
)


def cached(
    dataset: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    transform: Callable[[Any], Any] | None = None,
    limit: int | str | None = None,
) -> Dataset[Any]:
    """Wrap a map-style dataset so that each sample is read from it once.

    With `path`, a folder on a local disk, later runs reuse the samples whose data and files
    are unchanged. Without, they last for this run: in RAM where they fit, else in the temporary
    folder. `transform` is applied after the cache, on every read. Past `limit` (bytes, or "20GB")
    samples come from `dataset`.
    """
    if is_stream(dataset):
        raise StokerError(
            "cached needs a dataset with __getitem__ and __len__, which "
            f"{type(dataset).__name__} is not. stoker.pack stores a stream."
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be callable, not {transform!r}")
    if path is not None:
        if "://" in (path := os.fsdecode(path)):
            raise StokerError(f"a cache needs a local folder, not {path}: stoker.pack takes URLs")
        path = os.path.abspath(os.path.expanduser(path))
        if os.path.isfile(path):
            raise StokerError(f"a cache needs a folder, and {path} is a file")
    size = None if limit is None else 0 if limit == 0 else parse_bytes(limit)
    return Cached(dataset, path, transform, size)


class Cached(Dataset[Any]):
    """A dataset that keeps the samples of another in a store. `cached` returns it."""

    def __init__(self, dataset: Any, path: str | None, transform: Any, limit: int | None) -> None:
        self._dataset, self._path, self._transform, self._limit = dataset, path, transform, limit
        self._attach()

    def _attach(self) -> None:
        self._length = len(self._dataset)
        self._home: Home | None = None
        self._source: SourceReader | None = None
        self._full = self._said_unseen = False
        self._maker = _birth(os.getpid())
        self._warned: set[str] = set()
        sizes: list[int] = []

        def measure(sample: Any) -> Any:
            sizes.append(len(cache_entry.encode(sample)))
            return sample

        # Only a store that another run or rank may use has to know what its samples come from.
        survey = Survey(self._dataset) if self._path or meeting.job() else None
        self._probed = probe(self._dataset, self._length, measure, survey)
        self._settings = SettingsWatch(self._dataset, self._probed)
        if self._probed.randomness:
            self._warn(f"{self._probed.randomness}, so nothing is cached.", _ADVICE)
            return
        samples = {str(index): digest for index, digest in self._probed.digests.items()}
        label = {"length": self._length, "code": code_digest(self._dataset), "samples": samples}
        # Samples of unknown size go to the disk.
        expected = sum(sizes) * self._length // len(sizes) if sizes else 1 << 62
        try:
            if self._path and survey:
                self._home = named_home(self._path, label, self._dataset, survey)
            else:
                self._home = unnamed_home(label, min(expected, self._limit or expected), survey)
        except OSError as error:
            self._warn("is read without a cache, since none could be made:", f"{error}.")

    def __getattr__(self, name: str) -> Any:
        """The dataset's public attributes, such as `classes`.

        Not its special ones: `__getitems__` would load past the cache.
        """
        if name.startswith("_") or "_dataset" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        length = len(self._dataset)
        if length != self._length and self._home is not None:
            self._home = None
            self._warn("has changed its length, so its cache is stale.", "Call cached() again.")
        self._usable_home()  # A sampler asks, which saves later workers this check.
        return length

    def _usable_home(self) -> Home | None:
        if self._home is not None and (name := self._settings.culprit()):
            self._warn(
                f"may give other samples since its attribute {name!r} changed, so its cache is "
                "stale and is not used.",
                "Call cached() again, or move what varies into cached(..., transform=).",
            )
            return None
        return self._home

    def __getitem__(self, key: Any) -> Any:
        sample = self._sample(key)
        return sample if self._transform is None else self._transform(sample)

    def _sample(self, key: Any) -> Any:
        home = self._usable_home()
        if home is None or this_thread.watch:  # Another store has to see the sample's files.
            return self._dataset[key]
        try:
            index = position(operator.index(key), self._length)
        except TypeError:
            self._warn("was asked for a key that is no integer.", "Such samples are not cached.")
            return self._dataset[key]
        if entries := home.store.get([index]):
            try:
                return cache_entry.decode(entries[0])
            except Exception as error:
                self._warn("has cached samples that no longer load:", f"{error!r}.")
                return self._dataset[index]
        try:
            if self._full and self._transform is None:
                return self._dataset[index]
            return self._fill(home, index)
        finally:
            self._settings.ignore_changes_by_reading()

    def _fill(self, home: Home, index: int) -> Any:
        if self._source is None or self._source.pid != os.getpid():
            self._source = SourceReader(self._dataset, self._probed.self_seeded)
        watch = FileWatch() if self._path else None
        with watch or contextlib.nullcontext():
            sample, is_random = self._source.read(index, self._transform is not None)
        expected = self._probed.digests.get(index)
        if is_random:
            self._warn("draws random numbers for some samples, which are not cached.", _ADVICE)
            return sample
        try:
            changed = expected is not None and sample_digest(sample) != expected
            entry = cache_entry.encode(sample)
            if self._transform is not None:  # It may work in place, on the source's own memory.
                sample = cache_entry.decode(entry)
        except Exception as error:
            self._warn("has samples that cannot be pickled and are not cached:", f"{error!r}.")
            return sample
        if changed:
            home.store.retire()
            self._full = True
            self._warn(f"{varying(index)}. Its cache is given up.", _ADVICE)
        elif not self._full:
            self._keep(home, index, entry, lines_of(index, watch) if watch else [])
        return sample

    def _keep(self, home: Home, index: int, entry: bytes, lines: list[bytes]) -> None:
        limit = home.room if self._limit is None else self._limit
        if self._path is None and home.place == "memory":
            limit = min(limit, home.room)
        if self._said_unseen and UNSEEN in lines:
            lines.remove(UNSEEN)
        try:
            if home.store.put(index, entry, limit, home.address + SOURCES_ENDING, b"".join(lines)):
                self._said_unseen |= UNSEEN in lines
                return
            reason = "" if limit == self._limit else f"it may take {format_bytes(limit)}"
        except OSError as error:
            reason = error.strerror or str(error)
        self._full = True
        if reason:
            self._warn(
                f"does not fit its cache in {home.place} ({reason}).",
                "The rest is read from the source. Give cached() a path with more room.",
            )

    def _stoker_batch(self, keys: Any) -> Any:
        home = self._usable_home()
        if home is None or self._transform is not None:
            return NotImplemented
        indices = positions(keys, self._length)
        entries = None if indices is None else home.store.get(indices.tolist())
        return NotImplemented if entries is None else cache_entry.decode_batch(entries)

    def _warn(self, finding: str, detail: str) -> None:
        if finding not in self._warned:
            self._warned.add(finding)
            warn(f"cached: {type(self._dataset).__name__} {finding} {detail}")

    def __getstate__(self) -> dict[str, Any]:
        """An ordinary pickle may go to another host, so it holds only the store's address."""
        home = self._home
        where = home and (home.store.label["id"], home.place, home.room, home.address)
        start = home.store.start if home else 0
        return {**vars(self), "_source": None, "_home": None, "_where": where, "_start": start}

    def __setstate__(self, state: dict[str, Any]) -> None:
        where, start = state.pop("_where", None), state.pop("_start", 0)
        vars(self).update(state)
        if where:
            # Once the process that checked the store's sources has ended, this is a later run.
            is_same_run = "_maker" in state and self._maker == _birth(self._maker[0])
            store = reopen(where[3], start, "id", where[0]) if is_same_run else None
            if store is None:
                self._attach()
            else:
                self._home = Home(store, *where[1:])

    def __repr__(self) -> str:
        place = self._home.place if self._home else "no cache"
        return f"<stoker.cached: {type(self._dataset).__name__}, {place}>"


def _birth(pid: int) -> tuple[int, float | None]:
    try:
        return pid, psutil.Process(pid).create_time()
    except psutil.Error:
        return pid, None


def _send_to_child(dataset: Cached) -> Any:
    return object.__new__, (Cached,), {**vars(dataset), "_source": None}


ForkingPickler.register(Cached, _send_to_child)
