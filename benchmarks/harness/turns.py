"""Processes that take short turns, each stopped meanwhile, so that a host's drift hits all alike.

A server reads one request a line, as JSON, and answers each with a whole number.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

TURN = 0.2


@contextlib.contextmanager
def server(*arguments: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGCONT)
            process.communicate()


def in_turns(servers: list[subprocess.Popen], *request) -> list[tuple[int, float]]:
    """Return each server's answer, and the seconds for which it ran."""
    seconds, answers = dict.fromkeys(servers, 0.0), {}
    for process in servers:
        os.killpg(process.pid, signal.SIGSTOP)
        print(json.dumps(request), file=process.stdin, flush=True)
    while waiting := [process for process in servers if process not in answers]:
        for process in waiting:
            start = time.perf_counter()
            os.killpg(process.pid, signal.SIGCONT)
            if select.select([process.stdout], [], [], TURN)[0]:
                answers[process] = int(process.stdout.readline())
            os.killpg(process.pid, signal.SIGSTOP)
            seconds[process] += time.perf_counter() - start
    return [(answers[process], seconds[process]) for process in servers]
