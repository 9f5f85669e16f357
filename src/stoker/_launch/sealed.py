"""Runs a command that no signal of the terminal reaches, and that is ended without a last word.

A script that is asked to end runs its handlers and `finally` blocks, which may save a model.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker._util.errors import StokerError

_KILLER = os.path.join(os.path.dirname(__file__), "killer.py")
_APART: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}


@contextlib.contextmanager
def sealed(
    command: Sequence[str], environment: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """The command and all that it started are killed when the block or this process ends."""
    with contextlib.ExitStack() as stack:
        # This lets the caller clean up. The killer acts on any other death too.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        killer = subprocess.Popen(
            [sys.executable, _KILLER], bufsize=0, stdin=subprocess.PIPE, **_APART
        )
        stack.enter_context(killer)
        assert killer.stdin
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False, **_APART)
        except OSError as error:
            raise StokerError(f"cannot run {command[0]}: {error.strerror}") from None
        killer.stdin.write(b"%d\n" % process.pid)
        stack.callback(process.wait)
        stack.callback(killer.stdin.close)
        yield process
