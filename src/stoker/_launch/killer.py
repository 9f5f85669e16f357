"""A script that reads a process's id, and kills that process's whole tree when its input ends."""

import contextlib
import os
import sys

import psutil

# These end by themselves, once they have removed the shared memory that the others leave.
_CLEANERS = "multiprocessing.resource_tracker", "torch_shm_manager"


def _is_cleaner(process: psutil.Process) -> bool:
    return any(name in word for word in process.cmdline() for name in _CLEANERS)


def _family(root: int) -> list[psutil.Process]:
    """The processes of the session that `root` began, and their descendants."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if root == (os.getsid(process.pid) if os.name == "posix" else process.pid):
                found += [process, *process.children(recursive=True)]
    return found


def main() -> None:
    if not (text := sys.stdin.read()):
        return
    root = int(text)
    # All are frozen first, so that none sees another die, or starts a new one.
    seen, frozen = set(), []
    while new := [one for one in dict.fromkeys(_family(root)) if one not in seen]:
        seen.update(new)
        for process in new:
            with contextlib.suppress(psutil.Error):
                if not _is_cleaner(process):
                    process.suspend()
                    frozen.append(process)
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    main()
