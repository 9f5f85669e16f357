"""How the ranks of a host come to share an unnamed file.

Each rank that holds one leaves a note in a folder: a symbolic link whose text is the file's address
in /proc, and an offset in it.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from multiprocessing import util
from typing import TypeVar

from filelock import FileLock

from stoker._system.files import SharedFile
from stoker._system.host import has_joined
from stoker._system.places import own_folder, remove

_Held = TypeVar("_Held")
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


def job() -> str | None:
    """What the ranks of one launch have in common. None if this is no rank, or they cannot meet."""
    if not has_joined() and all(os.environ.get(name, "1") == "1" for name in _RANK_COUNTS):
        return None
    if not os.path.isdir("/proc/self/fd"):
        return None
    if port := os.environ.get("MASTER_PORT"):
        return f"{os.environ.get('MASTER_ADDR')}:{port}"
    return str(os.getppid())


def address_of(file: SharedFile) -> str:
    """A path by which another process of this host may open the file."""
    return f"/proc/{os.getpid()}/fd/{file.open().fd}"


def meet(
    name: str,
    join: Callable[[str, int], _Held | None],
    make: Callable[[], _Held],
    locate: Callable[[_Held], tuple[SharedFile, int]],
) -> _Held:
    """What `join` finds at the address and offset in another rank's note, or else `make()`.

    A note may have outlived its rank, so `join` must check that the file is the one called `name`.
    """
    folder = own_folder("ranks")
    with FileLock(os.path.join(folder, "lock")):
        _remove_dead_notes(folder)
        held = None
        for number in itertools.count():
            if not os.path.islink(note := os.path.join(folder, f"{name}.{number}")):
                break
            with contextlib.suppress(OSError, ValueError):
                address, _, offset = os.readlink(note).partition("@")
                if held is None and os.path.isfile(address):
                    held = join(address, int(offset))
        held = make() if held is None else held
        file, start = locate(held)
        os.symlink(f"{address_of(file)}@{start}", note)
    util.Finalize(held, remove, (note,), exitpriority=0)
    return held


@functools.cache
def _remove_dead_notes(folder: str) -> None:
    """Remove the notes of ranks that were killed. Once is enough for a process."""
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(OSError):
            if entry.is_symlink() and not os.path.exists(os.readlink(entry).partition("@")[0]):
                os.unlink(entry)
