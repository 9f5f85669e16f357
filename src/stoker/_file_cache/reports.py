"""The kernel's reports of changes to files, which all the users of a cache on a host share.

There is one inotify instance and no thread. Whoever is about to trust a file first empties the
queue, and notes each event as the present tick in a shared slot. A file is as it was at some tick
if none of the slots on the way to it has a later one.
"""

import contextlib
import os
import socket
import struct
import sys
from typing import Any

from xxhash import xxh3_64_intdigest

from stoker._file_cache.counters import counters
from stoker._system.files import UnnamedFile, WriteLock

if sys.platform == "linux":
    from fcntl import ioctl
    from termios import FIONREAD

    from inotify_simple import INotify, flags

EVERYTHING = 0  # The slot that is on the way to every file.
_WATCHES, _NAMES = 1 << 17, 1 << 18  # Slots for each. To share one costs only a needless check.
_TICK, _IS_BUSY, _LAST_WATCH, _MEMBERS, _SERVED, _ADDRESS, _PASSWORD = range(7)
_DESCRIPTOR = struct.Struct("i")
_NOTHING = _DESCRIPTOR.pack(0)


def slot_of(watch: int, name: str = "") -> int:
    """The slot of a watched file or folder, or of a name in that folder."""
    if not name:
        return watch % _WATCHES
    return _WATCHES + xxh3_64_intdigest(os.fsencode(name), watch) % _NAMES


def is_of_name(slot: int) -> bool:
    return slot >= _WATCHES


def join(file: UnnamedFile) -> "Reports":
    """Make the instance; or if another rank has, a mailbox to which that one will send it."""
    reports = Reports(file, None, None)
    if sys.platform == "linux":
        with contextlib.suppress(OSError), WriteLock(file.open()):  # Instances can run out.
            reports.join()
    return reports


class Reports:
    """One process's access to the reports."""

    def __init__(self, file: UnnamedFile, instance: Any, mailbox: Any) -> None:
        self._file, self._instance, self._mailbox = file, instance, mailbox
        self._inotify: Any = None
        self._copies: list[UnnamedFile] = []  # Threads may each make one.
        # By slot: the tick of the last change, of the last opening, and when no writer was found.
        self._state, self.changed, self.opened, self.probed = counters(
            file, "Q", 8, _WATCHES + _NAMES, _WATCHES, _WATCHES
        )

    def __reduce__(self) -> Any:
        return Reports, (self._file, self._instance, self._mailbox)

    @property
    def name(self) -> int:
        """What tells these reports from all others, whose ticks and slots mean something else."""
        return int(self._state[_ADDRESS])

    @property
    def last_watch(self) -> int:
        """The highest number of a watch, which no count of them can exceed."""
        return int(self._state[_LAST_WATCH])

    def join(self) -> None:
        state = self._state
        if not state[_MEMBERS]:
            self._inotify = INotify(closefd=False)
            self._instance = UnnamedFile(self._inotify.fileno())
            state[_ADDRESS], state[_PASSWORD] = struct.unpack("QQ", os.urandom(16))
            state[_SERVED] = 1
        else:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mailbox:
                mailbox.bind(self._address(state[_MEMBERS]))
                self._mailbox = UnnamedFile(mailbox.detach())
        state[_MEMBERS] += 1

    def _address(self, member: int) -> str:
        return f"\0stoker-{self._state[_ADDRESS]:x}-{member}"

    def _serve(self) -> None:
        """Send the instance to the ranks that wait for it. Unlike a file, it cannot be reopened."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(self._inotify.fileno()))]
        message = [b"%d" % self._state[_PASSWORD]]
        first, self._state[_SERVED] = self._state[_SERVED], (members := self._state[_MEMBERS])
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            for member in range(first, members):
                with contextlib.suppress(OSError):  # That rank has ended.
                    sender.sendmsg(message, rights, socket.MSG_DONTWAIT, self._address(member))

    def _receive(self) -> None:
        """Look into the mailbox, and leave the message there for the rank's other processes."""
        with socket.socket(fileno=os.dup(self._mailbox.open().fd)) as mailbox:
            mailbox.setblocking(False)
            peek = socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
            message, rights, _, _ = mailbox.recvmsg(32, socket.CMSG_LEN(_DESCRIPTOR.size), peek)
        for _, _, descriptor in rights:
            instance = UnnamedFile(*_DESCRIPTOR.unpack(descriptor))
            self._instance = instance if message == b"%d" % self._state[_PASSWORD] else None

    def _connect(self) -> bool:
        try:
            if self._instance is None and self._mailbox is not None:
                self._receive()
            if (instance := self._instance) is not None:
                # The library cannot adopt a descriptor, so one of its own is overwritten.
                self._copies.append(UnnamedFile((inotify := INotify(closefd=False)).fileno()))
                os.dup2(instance.open().fd, inotify.fileno(), inheritable=False)
                self._inotify = inotify
        except BlockingIOError:
            pass
        except OSError:
            self._instance = self._mailbox = None
        return self._inotify is not None

    def catch_up(self) -> int | None:
        """Note all that has happened by now, and give the tick. None if there are no reports."""
        if self._inotify is None and not self._connect():
            return None
        state = self._state
        if state[_SERVED] != state[_MEMBERS]:
            self._serve()
        tick: int = state[_TICK]  # Before the two looks, or its events might still be to come.
        is_empty = ioctl(self._inotify.fileno(), FIONREAD, _NOTHING) == _NOTHING
        # Another process may be noting the events now, or have done so since the tick was read.
        return tick if is_empty and not state[_IS_BUSY] and state[_TICK] == tick else self.note()

    def note(self, slot: int | None = None) -> int:
        """Note the queue's events, and a change at `slot`, under a new tick."""
        state, changed = self._state, self.changed
        with WriteLock(self._file.open()):
            was_killed, state[_IS_BUSY] = state[_IS_BUSY], 1
            tick: int = state[_TICK] + 1
            state[_TICK] = tick
            if was_killed:  # The last to be here took some events with it.
                changed[EVERYTHING] = tick
            if slot is not None:
                changed[slot] = tick
            for watch, mask, _, name in self._inotify.read(timeout=0) if self._inotify else ():
                if mask & flags.Q_OVERFLOW:
                    changed[EVERYTHING] = tick
                else:
                    (self.opened if mask & flags.OPEN else changed)[slot_of(watch, name)] = tick
            state[_IS_BUSY] = 0
        return tick

    def watch(self, path: str, events: int) -> int:
        """Have more events of a file or a folder reported. It gives the watch's number."""
        watch: int = self._inotify.add_watch(path, events | flags.MASK_ADD | flags.DONT_FOLLOW)
        self._state[_LAST_WATCH] = max(watch, self._state[_LAST_WATCH])
        return watch
