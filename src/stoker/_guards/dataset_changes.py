"""Changes to a dataset of which persistent workers already have their copies.

Workers that got only a part of a change could pair samples with the wrong labels, so a change takes
new workers. Only a new epoch is carried to the old ones, and for a stream, numbers and texts too.
"""

import contextlib
import inspect
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from stoker._guards import attributes
from stoker._guards.attributes import SCALARS, STATE, AttributeHasher, Path
from stoker._guards.content import LimitReached, Sink
from stoker._inspect.objects import package_of
from stoker._rng import generators

_SHARE_OF_TIME = 0.02  # Of the time between two looks, that comparing whole containers may take.
_LEAST_SECONDS = 0.02  # That it may take in any case.
_FIRST_SECONDS = 5.0  # That it may take for a value that is new.
_HANDLE_BYTES = 4 << 20  # What pickles to more is no handle.
_EPOCH_NAMES = "epoch", "_epoch", "_epoch_is_set"
_MISSING: Any = type("Missing", (), {})()


class NewValue(NamedTuple):
    """An attribute's value in the training process."""

    shown: str  # The attribute's name in a message.
    value: Any
    earlier: tuple[Any, ...]  # The values that a worker has if it has left the attribute alone.


class Changes(NamedTuple):
    """What is carried to workers, since they started."""

    epochs: dict[Path, int]  # For `set_epoch`, by its object.
    values: dict[Path, NewValue]  # By the path of an object, and then the attribute's name.


class Difference(NamedTuple):
    """An attribute that is not what it was at the last look."""

    path: Path
    new: NewValue
    is_epoch: bool  # It only notes the argument of `set_epoch`.
    is_simple: bool  # It is a number, a text or a generator's state.
    is_stokers: bool  # Its owner is.

    @property
    def may_be_cache(self) -> bool:
        return str(self.path[-1]).startswith("_") and not self.is_simple


@dataclass(slots=True)
class _Attribute:
    """A value as it was at the last look."""

    value: Any
    length: int | None = None
    hash: int | None = None  # None if there was no time for it.
    seconds: float = 0.0  # That the hash takes.
    kept: Any = None  # The parts that count by their identity.


class ChangeWatch:
    """The trainer's watch on a dataset's attributes. It is made as the workers start."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.changes: Changes | None = None  # It is the same object until more is carried.
        self.differences: list[Difference] = []  # Those that have not been dealt with.
        self._roots = dict(roots)
        self._owners = {path: (shown, owner) for path, shown, owner in attributes.owners(roots)}
        self._apart = {id(owner): owner for _, owner in self._owners.values()}
        self._measured: dict[int, _Attribute] = {}  # By the value's id, during one look.
        self._shares_memory = False
        self._deadline = time.monotonic() + _FIRST_SECONDS
        self._attributes = {
            path: {name: self._measure(value) for name, value in self._members(path).items()}
            for path in [(), *self._owners]
        }
        self._measured = {}
        self._looked_at = time.monotonic()
        self._saved_seconds = self._most_seconds = 0.0

    def _members(self, path: Path) -> dict[str, Any]:
        if not path:
            return self._roots
        found = attributes.members(owner := self._owners[path][1])
        if package_of(type(owner)) != "stoker":
            return found
        # stoker's own datasets keep what is each process's own in private attributes.
        return {name: one for name, one in found.items() if name[0] != "_" or name in _EPOCH_NAMES}

    def look(self, roots: Mapping[str, Any]) -> None:
        """Add to `differences`."""
        started, self._roots = time.monotonic(), dict(roots)
        self._saved_seconds += (started - self._looked_at) * _SHARE_OF_TIME
        self._deadline = started + max(_FIRST_SECONDS, self._saved_seconds)
        self._most_seconds = self._affordable_seconds(max(_LEAST_SECONDS, self._saved_seconds))
        for path in self._attributes:
            self._compare(path)
        self._measured, self._looked_at = {}, time.monotonic()
        self._saved_seconds = max(0.0, self._saved_seconds - (self._looked_at - started))

    def _affordable_seconds(self, seconds: float) -> float:
        """The cost of the dearest hash that fits in this time, together with all cheaper ones."""
        groups = self._attributes.values()
        costs = {id(one): one.seconds for group in groups for one in group.values() if one.seconds}
        most = 0.0
        for cost in sorted(costs.values()):
            if (seconds := seconds - cost) >= 0:
                most = cost
        return most

    def _measure(self, value: Any) -> _Attribute:
        if type(value) in SCALARS:
            return _Attribute(value)
        if id(value) not in self._measured:
            started, sink = time.thread_time(), Sink(deadline=self._deadline)
            hasher = AttributeHasher(sink, self._apart)
            measured = _Attribute(value, attributes.length(value), kept=hasher.kept)
            with contextlib.suppress(Exception):  # The time is up, or a list holds itself.
                hasher.dump(value)
                measured.hash = sink.hash.intdigest()
            measured.seconds = (time.thread_time() - started) * (1 if measured.hash else 2)
            self._measured[id(value)] = measured
            self._shares_memory |= hasher.shares_memory
        return self._measured[id(value)]

    def _compare(self, path: Path) -> None:
        earlier, now = self._attributes[path], self._members(path)
        shown, owner = self._owners.get(path, ("loader", None))
        for name in [*now, *(earlier.keys() - now.keys())]:
            before, value = earlier.get(name) or _Attribute(_MISSING), now.get(name, _MISSING)
            is_same_object = before.value is value and before.length == attributes.length(value)
            if is_same_object and before.seconds > self._most_seconds:
                continue
            after = earlier[name] = self._measure(value)
            if not _differ(before, after) or _comes_from_loading(name, before.value, after):
                continue
            is_simple = name == STATE or (type(value) in SCALARS and attributes.can_assign(owner))
            is_epoch = is_simple and hasattr(type(owner), "set_epoch") and name in _EPOCH_NAMES
            new = NewValue(f"{shown}.{name}", value, (before.value,))
            is_stokers = package_of(type(owner)) == "stoker"
            self.differences.append(Difference((*path, name), new, is_epoch, is_simple, is_stokers))

    def carry(self, differences: list[Difference]) -> None:
        """Add simple differences to `changes`."""
        if not differences:
            return
        so_far = self.changes or Changes({}, {})
        epochs, values = dict(so_far.epochs), dict(so_far.values)
        for path, new, is_epoch, _, _ in differences:
            earlier = (*values[path].earlier[:1], *new.earlier) if path in values else new.earlier
            is_known = not is_epoch and SCALARS.issuperset(map(type, earlier))
            values[path] = new._replace(earlier=earlier if is_known else ())
            if is_epoch and path[-1] != "_epoch_is_set" and self._may_call(path[:-1], new.value):
                epochs[path[:-1]] = new.value
        self.changes = Changes(epochs, values)

    def _may_call(self, path: Path, epoch: Any) -> bool:
        """Whether workers can repeat `set_epoch`, which must not write to what they share."""
        owner = self._owners[path][1]
        try:
            inspect.signature(owner.set_epoch).bind(epoch)
        except (TypeError, ValueError):
            return False
        return type(epoch) is int and not self._shares_memory


def _differ(before: _Attribute, after: _Attribute) -> bool:
    if inspect.ismethod(before.value) and before.value == after.value:  # Each is a new object.
        return False
    if before.hash is not None and after.hash is not None:
        return before.hash != after.hash
    if type(before.value) is type(after.value) in SCALARS:
        return before.value is not after.value and bool(before.value != after.value)
    return before.value is not after.value or before.length != after.length


def _comes_from_loading(name: str, before: Any, after: _Attribute) -> bool:
    """Whether the training process has only drawn from a generator, or opened a file for itself."""
    if name == STATE:
        with contextlib.suppress(Exception):  # An engine that NumPy does not have.
            return generators.leads_to(before, after.value)
    was_unset = before is None or before is _MISSING or before is after.value
    is_transform = callable(after.value) and attributes.is_owner(after.value)
    if is_transform or not (was_unset and after.kept):
        return False
    try:
        cloudpickle.dump(after.value, Sink(_HANDLE_BYTES))
    except Exception as error:
        return not isinstance(error, LimitReached)
    return False


def unseen_text(shown: str, reason: str) -> str:
    return (
        f"{shown} has changed in the training process, but {reason}. Turn persistent_workers off, "
        "or call loader.close() after such a change."
    )


def apply(roots: Mapping[str, Any], changes: Changes, applied: Changes | None) -> str | None:
    """A worker's side: take what is new since `applied`, and give a warning about the rest."""
    applied, missed, called = applied or Changes({}, {}), None, set()
    for path, epoch in changes.epochs.items():
        owner: Any = attributes.find(roots, path) if epoch != applied.epochs.get(path) else None
        if hasattr(type(owner), "set_epoch"):
            called.add(path)
            if getattr(owner, "epoch", None) != epoch:
                owner.set_epoch(epoch)
    for path, new in changes.values.items():
        if new == applied.values.get(path):
            continue
        owner = attributes.find(roots, path[:-1])
        present = attributes.members(owner).get(path[-1], _MISSING)
        has_moved = new.earlier and type(present) in SCALARS
        has_moved = has_moved and present not in (*new.earlier, new.value)
        if owner is None or (has_moved and not any(path[: len(at)] == at for at in called)):
            missed = missed or new.shown
        else:
            attributes.assign(owner, path[-1], new.value)
    return missed and unseen_text(missed, "a persistent worker has changed it too")
