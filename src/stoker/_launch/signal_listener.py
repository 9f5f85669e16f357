"""A process in the launcher's group, which tells whether a signal went to the whole group.

It starts with the signals blocked, so each stays pending until asked about. If the launcher is
killed outright, it ends the command too. Run as a script, with the command's process id.
"""

import contextlib
import os
import signal
import sys


def main(command: int) -> None:
    while question := os.read(0, 1):
        if question == b"\0":
            return
        pending = question[0] in signal.sigpending()
        if pending:
            signal.sigwait([question[0]])
        os.write(1, bytes([pending]))
    with contextlib.suppress(OSError):
        os.kill(command, signal.SIGTERM)


if __name__ == "__main__":
    main(int(sys.argv[1]))
