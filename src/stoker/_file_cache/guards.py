"""Knowing from the kernel's reports that a path still leads to the same, unchanged file.

Each folder and symbolic link on the way is watched. So is the file itself while watches are
plentiful, which also shows writes through other hard links, and who opens it.
"""

import contextlib
import functools
import os
import stat
import sys
from typing import NamedTuple

from stoker._file_cache import writers
from stoker._file_cache.reports import EVERYTHING, Reports, is_of_name, slot_of

if sys.platform == "linux":
    from inotify_simple import flags

    _ITSELF = flags.ATTRIB | flags.MOVE_SELF | flags.DELETE_SELF
    _NAMES = _ITSELF | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.ONLYDIR
    _WRITES = flags.MODIFY | flags.CLOSE_WRITE

_MOST_LINKS = 16
_MOST_FOLDERS = 1 << 14  # That a process remembers.
_MOST_FILE_WATCHES = 1 << 16


class Guard(NamedTuple):
    """The slots on the way to a file, and a tick at which it was as we know it."""

    tick: int
    watch: int  # The file's own, or 0.
    slots: tuple[int, ...]


class Destination(NamedTuple):
    """Where a path leads."""

    real: str
    status: os.stat_result
    guard: Guard  # Its watch is that of the folder that holds the name, or 0.


class FileGuards:
    """The maker and the judge of guards."""

    def __init__(self, reports: Reports) -> None:
        self.reports = reports
        self._folders: dict[str, tuple[str, Guard]] = {}  # With the real path and its own watch.
        self._reporting_writes: set[int] = set()

    def is_quiet(self, guard: Guard) -> bool:
        """Whether no change has been reported since the guard was made."""
        return self.reports.catch_up() is not None and self._was_quiet(guard)

    def _was_quiet(self, guard: Guard) -> bool:
        return bool(max(map(self.reports.changed.__getitem__, guard.slots)) <= guard.tick)

    def was_written(self, guard: Guard | None) -> bool:
        """Whether the file itself may have changed, whatever its status says."""
        if guard is None:
            return False
        # Writes to a file that has no watch are reported under its name.
        slots = [slot_of(guard.watch)] if guard.watch else filter(is_of_name, guard.slots)
        return any(self.reports.changed[slot] > guard.tick for slot in slots)

    def is_of_another(self, guard: Guard | None, path: str) -> bool:
        """Whether the file at a path is not the one that is watched, or raise OSError."""
        if guard is None or not guard.watch or self.reports.catch_up() is None:
            return False
        return self.reports.watch(os.path.realpath(path), _ITSELF) != guard.watch

    def holds(self, guard: Guard, path: str) -> bool:
        """Whether the events so far show the file unchanged, and nobody able to write to it."""
        reports, slot = self.reports, slot_of(guard.watch)
        if not self._was_quiet(guard):
            return False
        if reports.opened[slot] <= reports.probed[slot]:
            return True
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        try:
            return not self.has_writer(guard, descriptor) and self.is_quiet(guard)
        finally:
            os.close(descriptor)

    def has_writer(self, guard: Guard | None, descriptor: int) -> bool:
        """Probe a file. If it has no writer, no opening so far needs another probe."""
        tick = self.reports.catch_up()
        if writers.has_writer(descriptor):
            return True
        if guard is not None and guard.watch and self._was_quiet(guard):
            self.reports.probed[slot_of(guard.watch)] = tick
        return False

    def locate(self, path: str) -> Destination | None:
        """Watch the way to a file. None if there is no file, or not all of it can be watched."""
        try:
            if (tick := self.reports.catch_up()) is None:
                return None
            place = self._follow(path, tick, 0)
        except (OSError, RecursionError):
            return None
        return place if place.guard.watch else None

    def _follow(self, path: str, tick: int, links: int) -> Destination:
        head, _, name = path.rpartition("/")
        folder, (_, watch, slots) = self._folder(head, tick, links)
        status = os.lstat(real := os.path.normpath(os.path.join(folder, name)))
        slots = (*slots, slot_of(watch, name)) if watch else slots
        if not stat.S_ISLNK(status.st_mode):
            return Destination(real, status, Guard(tick, watch, slots))
        if not watch or links > _MOST_LINKS or real.startswith("/proc/"):
            raise OSError("nothing would report a change of this link")
        real, status, inner = self._follow(os.path.join(folder, os.readlink(real)), tick, links + 1)
        return Destination(real, status, inner._replace(slots=tuple({*slots, *inner.slots})))

    def _folder(self, path: str, tick: int, links: int) -> tuple[str, Guard]:
        if (known := self._folders.get(path)) is not None and self._was_quiet(known[1]):
            return known
        real, guard = "/", Guard(tick, -1, (EVERYTHING,))
        if path:
            real, _, guard = self._follow(path, tick, links)
        if self.reports.last_watch > _most_watches() * 3 // 4:  # Other programs need some too.
            raise OSError("too many watches")
        try:
            watch = self.reports.watch(real, _NAMES)
            guard = Guard(tick, watch, (*guard.slots, slot_of(watch)))
        except PermissionError:  # Its parent and its subfolders report for one that is not listed.
            if not guard.watch:
                raise
            guard = guard._replace(watch=0)
        if len(self._folders) >= _MOST_FOLDERS:
            self._folders.clear()
        self._folders[path] = real, guard
        return real, guard

    def guard(self, place: Destination) -> Guard | None:
        """Watch the file that was located. What is learnt of it from now on holds for the guard."""
        reports, (_, folder, slots), watch = self.reports, place.guard, 0
        with contextlib.suppress(OSError):
            if reports.last_watch < min(_MOST_FILE_WATCHES, _most_watches() // 4):
                openings = flags.OPEN if writers.can_tell(place.status) else 0
                watch = reports.watch(place.real, _ITSELF | _WRITES | openings)
                slots = (*slots, slot_of(watch))
            elif place.status.st_nlink > 1:
                return None
            elif folder not in self._reporting_writes:
                self._reporting_writes.add(reports.watch(os.path.dirname(place.real), _WRITES))
            if (tick := reports.catch_up()) is not None and self._was_quiet(place.guard):
                return Guard(tick, watch, slots)
        return None


@functools.cache
def _most_watches() -> int:
    """How many all the programs of this user may have."""
    try:
        with os.fdopen(os.open("/proc/sys/fs/inotify/max_user_watches", os.O_RDONLY)) as file:
            return int(file.read())
    except OSError:
        return 8192
