"""The seam between stoker and the operating system's shared memory and signalling."""

import functools
import os
import socket
from collections.abc import Callable
from typing import Protocol

from stoker._system import memfd
from stoker._transport.segment import Handle, Segment
from stoker._util.errors import StokerError


class Platform(Protocol):
    """An operating system's shared memory, and its ways to reach a worker."""

    name: str
    can_fork: bool
    shared_loans: int  # Slots that the loop may hold and that stay reusable.
    most_loans: int  # Slots that the loop may hold before batches are copied instead.

    def create(self, size: int) -> Segment: ...

    def attach(self, handle: Handle, descriptor: Callable[[], int], private: bool) -> Segment:
        """Map another process's segment. Writes to a `private` mapping stay in this process."""

    def tie_to_parent(self, lifeline: socket.socket, report: socket.socket) -> None:
        """In a child: die when `lifeline` closes, and write stacks to `report` when asked."""

    def ask_for_stack(self, pid: int, lifeline: socket.socket) -> None: ...


def current_platform() -> Platform:
    native = "linux" if memfd.works() else "portable"
    return platform_named(os.environ.get("STOKER_PLATFORM") or native)


@functools.cache
def platform_named(name: str) -> Platform:
    if name == "linux":
        if not memfd.works():
            raise StokerError("STOKER_PLATFORM is 'linux', but this system has no memfd_create")
        from stoker._transport.linux import Linux

        return Linux()
    if name in ("portable", "portable-nofork"):
        from stoker._transport.portable import Portable

        return Portable(can_fork=name == "portable" and hasattr(os, "fork"))
    raise StokerError(f"STOKER_PLATFORM is {name!r}; use linux, portable or portable-nofork")
