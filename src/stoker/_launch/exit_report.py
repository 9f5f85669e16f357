"""Deciding, as a command under `stoker run` ends, whether any of its processes served a loader.

The command's first process may only start the others, as torchrun does. Those leave it a mark.
"""

import atexit
import contextlib
import os
import sys

from stoker._launch.options import LAUNCHER_VARIABLE, run_options

_MARK_VARIABLE = "STOKER_RUN_MARK"
_first_pid: int | None = None
_has_served = False


def is_wanted() -> bool:
    return LAUNCHER_VARIABLE in os.environ and not run_options().get("quiet")


def expect_loaders() -> None:
    """Run as each interpreter starts. On Windows the launcher stays, as the command's parent."""
    global _first_pid
    launcher = os.getpid() if os.name == "posix" else os.getppid()
    if is_wanted() and os.environ[LAUNCHER_VARIABLE] == str(launcher):
        import tempfile

        _first_pid, name = os.getpid(), f"stoker-run-{os.urandom(8).hex()}"
        os.environ[_MARK_VARIABLE] = os.path.join(tempfile.gettempdir(), name)
        atexit.register(_at_exit, os.environ[_MARK_VARIABLE])


def note_loader() -> None:
    global _has_served
    _has_served = True
    if os.getpid() != _first_pid and _MARK_VARIABLE in os.environ:
        with contextlib.suppress(OSError):
            os.mkdir(os.environ[_MARK_VARIABLE])


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # The stream may be closed.
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def _at_exit(mark: str) -> None:
    if os.getpid() != _first_pid:
        return
    try:
        os.rmdir(mark)
    except OSError:
        if not _has_served:
            say("stoker: served no loader, since the command iterated over no DataLoader.")
