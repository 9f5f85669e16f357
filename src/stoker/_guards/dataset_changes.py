"""Changes to a dataset of which persistent workers already have their copies.

Plain values and calls of `set_epoch` are carried to the workers. Any other change needs new ones.
"""

import contextlib
import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from stoker._guards import attributes
from stoker._guards.attributes import STATE, AttributeHasher, Path
from stoker._guards.content import LimitReached, Sink, hash_of
from stoker._inspect.objects import package_of
from stoker._rng import generators

_SHARE_OF_TIME = 0.02  # Of the time between two looks, that comparing whole containers may take.
_LEAST_SECONDS = 0.02  # That it may take in any case.
_FIRST_SECONDS = 5.0  # That it may take for a value that is new.
_MOST_BYTES = 4 << 20  # Of all that is carried. A copy in each worker takes memory.
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_EPOCH_NAMES = "epoch", "_epoch", "_epoch_is_set"
_MISSING: Any = type("Missing", (), {})()


class NewValue(NamedTuple):
    """An attribute's value in the training process."""

    shown: str  # The attribute's name in a message.
    pickled: bytes
    earlier: tuple[Any, ...]  # If it was a number or a text: the values that workers were given.


class Changes(NamedTuple):
    """The changes to a dataset since its workers started."""

    epochs: dict[Path, int]  # For `set_epoch`, by its object.
    values: dict[Path, NewValue]  # By the path of an object, and then the attribute's name.


@dataclass(slots=True)
class _Attribute:
    """A value as it was at the last look."""

    value: Any
    length: int | None = None
    hash: int | None = None  # None if there was no time for it.
    seconds: float = 0.0  # That the hash takes.
    is_plain: bool = True
    kept: Any = None


class ChangeWatch:
    """The trainer's watch on a dataset's attributes. It is made as the workers start."""

    def __init__(self, roots: Mapping[str, Any], repairs: bool) -> None:
        """Unless it `repairs`, only the epoch of stoker's own streams is carried."""
        self.changes: Changes | None = None  # It is the same object until more has changed.
        self.needs_new_workers = False
        self.goes_beyond_the_epoch = False
        self._first_changed: str | None = None  # As a message shows it.
        self._roots, self._repairs = dict(roots), repairs
        self._owners = list(attributes.owners(roots))
        self._apart = {id(owner): owner for _, _, owner in self._owners}
        self._epochs = {path: _epoch_of(owner) for path, _, owner in self._owners}
        self._measured: dict[int, _Attribute] = {}  # By the value's id, during one look.
        self._deadline = time.monotonic() + _FIRST_SECONDS
        self._attributes = {
            path: {name: self._measure(value) for name, value in _settings(owner).items()}
            for path, _, owner in self._owners
        }
        # A dataset may itself be a list or an array.
        self._data = {n: self._measure(r) for n, r in roots.items() if id(r) not in self._apart}
        self._measured = {}
        self._looked_at = time.monotonic()
        self._saved_seconds = self._most_seconds = 0.0

    def look(self, roots: Mapping[str, Any]) -> None:
        """Bring the public attributes up to date."""
        started = time.monotonic()
        self._saved_seconds += (started - self._looked_at) * _SHARE_OF_TIME
        self._deadline = started + max(_FIRST_SECONDS, self._saved_seconds)
        self._most_seconds = self._affordable_seconds(max(_LEAST_SECONDS, self._saved_seconds))
        for name, root in roots.items():
            if name in self._data:
                before, self._data[name] = self._data[name], self._again(self._data[name], root)
                is_changed = _differ(before, self._data[name])
            else:
                is_changed = root != self._roots[name] if callable(root) else False
            if is_changed:
                self._first_changed, self.needs_new_workers = self._first_changed or name, True
        for path, shown, owner in self._owners:
            self._compare(path, shown, owner)
        self._measured, self._looked_at = {}, time.monotonic()
        self._saved_seconds = max(0.0, self._saved_seconds - (self._looked_at - started))

    def warning(self) -> str | None:
        """For a loader that leaves its workers as they are."""
        return self._first_changed and (
            f"{self._first_changed} has changed in the training process, but persistent workers "
            "keep the copy that they started with. Turn persistent_workers off, or call "
            "loader.close() after such a change."
        )

    def _affordable_seconds(self, seconds: float) -> float:
        """The cost of the dearest hash that fits in this time, together with all cheaper ones."""
        groups = [self._data, *self._attributes.values()]
        costs = {id(one): one.seconds for group in groups for one in group.values() if one.seconds}
        most = 0.0
        for cost in sorted(costs.values()):
            if (seconds := seconds - cost) >= 0:
                most = cost
        return most

    def _measure(self, value: Any) -> _Attribute:
        if type(value) in _SCALARS:
            return _Attribute(value)
        if id(value) not in self._measured:
            started, sink = time.thread_time(), Sink(deadline=self._deadline)
            hasher = AttributeHasher(sink, self._apart)
            measured = self._measured[id(value)] = _Attribute(
                value, _length(value), kept=hasher.kept
            )
            with contextlib.suppress(Exception):  # Such as a list that holds itself.
                hasher.dump(value)
                measured.hash = sink.hash.intdigest()
            measured.is_plain = hasher.is_plain and measured.hash is not None
            measured.seconds = (time.thread_time() - started) * (1 if measured.hash else 2)
        return self._measured[id(value)]

    def _again(self, before: _Attribute, value: Any) -> _Attribute:
        is_same_object = before.value is value and before.length == _length(value)
        is_skipped = is_same_object and before.seconds > self._most_seconds
        return before if is_skipped else self._measure(value)

    def _compare(self, path: Path, shown: str, owner: Any) -> None:
        earlier, now = self._attributes[path], _settings(owner)
        epoch, carries = _epoch_of(owner), self._repairs or package_of(type(owner)) == "stoker"
        if carries and epoch is not None and epoch != self._epochs[path]:
            self._epochs[path] = epoch
            self._note({path: epoch}, {})
        for name in [*now, *(earlier.keys() - now.keys())]:
            before = earlier.get(name) or _Attribute(_MISSING)
            after = earlier[name] = self._again(before, now.get(name, _MISSING))
            if not _differ(before, after) or _comes_from_loading(name, before.value, after):
                continue
            is_epoch = hasattr(type(owner), "set_epoch") and name in _EPOCH_NAMES
            if not (self._repairs or (carries and is_epoch)):
                if not name.startswith("_") or type(after.value) in _SCALARS:  # It may be a cache.
                    self._first_changed = self._first_changed or f"{shown}.{name}"
                continue
            self.goes_beyond_the_epoch |= not is_epoch
            if after.is_plain and after.value is not _MISSING and attributes.can_assign(owner):
                self._carry((*path, name), f"{shown}.{name}", before.value, after.value)
            else:
                self.needs_new_workers = True

    def _carry(self, path: Path, shown: str, before: Any, value: Any) -> None:
        carried = self.changes.values if self.changes else {}
        room = _MOST_BYTES - sum(len(one.pickled) for at, one in carried.items() if at != path)
        try:
            pickle.dump(value, Sink(room))  # It stops early in a large one.
        except Exception:
            self.needs_new_workers = True
            return
        earlier = (*carried[path].earlier[:1], before) if path in carried else (before,)
        is_scalar = _SCALARS.issuperset(map(type, earlier))
        self._note({}, {path: NewValue(shown, pickle.dumps(value), earlier if is_scalar else ())})

    def _note(self, epochs: dict[Path, int], values: dict[Path, NewValue]) -> None:
        so_far = self.changes or Changes({}, {})
        self.changes = Changes(so_far.epochs | epochs, so_far.values | values)


def _settings(owner: Any) -> dict[str, Any]:
    """Its attributes. stoker's own datasets keep what is each process's own in private ones."""
    found = attributes.members(owner)
    if package_of(type(owner)) != "stoker":
        return found
    return {name: value for name, value in found.items() if name[0] != "_" or name in _EPOCH_NAMES}


def _length(value: Any) -> int | None:
    return len(value) if type(value) in (list, dict, set) else None


def _epoch_of(value: Any) -> int | None:
    epoch = getattr(value, "epoch", None) if hasattr(type(value), "set_epoch") else None
    return int(epoch) if epoch is not None and hasattr(epoch, "__index__") else None


def _differ(before: _Attribute, after: _Attribute) -> bool:
    if before.hash is not None and after.hash is not None:
        return before.hash != after.hash
    if type(before.value) is type(after.value) in _SCALARS:
        return before.value is not after.value and bool(before.value != after.value)
    return before.value is not after.value or before.length != after.length


def _comes_from_loading(name: str, before: Any, after: _Attribute) -> bool:
    """Whether the training process has only drawn from a generator, or opened a file for itself."""
    if name == STATE:
        with contextlib.suppress(Exception):  # An engine that NumPy does not have.
            return generators.leads_to(before, after.value)
    was_unset = before is None or before is _MISSING or before is after.value
    is_transform = callable(after.value) and attributes.is_owner(after.value)
    if after.is_plain or is_transform or not (was_unset and after.kept):
        return False
    try:
        cloudpickle.dump(after.value, Sink(_MOST_BYTES))
    except Exception as error:
        return not isinstance(error, LimitReached)
    return False


def apply(roots: Mapping[str, Any], changes: Changes, applied: Changes | None) -> str | None:
    """A worker's side: take what is new since `applied`, and give a warning about the rest."""
    applied, missed, called = applied or Changes({}, {}), None, set()
    for path, epoch in changes.epochs.items():
        owner: Any = attributes.find(roots, path) if epoch != applied.epochs.get(path) else None
        if hasattr(type(owner), "set_epoch"):
            called.add(path)
            if _epoch_of(owner) != epoch:
                owner.set_epoch(epoch)
    for path, new in changes.values.items():
        if new == applied.values.get(path):
            continue
        owner, value = attributes.find(roots, path[:-1]), pickle.loads(new.pickled)
        present = attributes.members(owner).get(path[-1], _MISSING)
        if hash_of(present) == hash_of(value):  # It may be in memory that the trainer shares.
            continue
        has_moved = new.earlier and type(present) in _SCALARS and present not in new.earlier
        follows_call = any(path[: len(owners)] == owners for owners in called)
        if owner is None or (has_moved and not follows_call):
            missed = missed or new.shown
        else:
            attributes.assign(owner, path[-1], value)
    return missed and (
        f"{missed} has changed in the training process, but a persistent worker has changed it "
        "too, and keeps its own value. Call loader.close() to start over from the trainer's."
    )
