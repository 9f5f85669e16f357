"""Copies of a run's loaders, which are timed under `stoker run`'s settings once the run is over.

Each is a fork from before its loader's first batch. It sleeps until the doctor asks, so the run's
own batches and figures are not touched, and the script need not start a second time.
"""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil

from stoker._doctor import trace
from stoker._doctor.agent import loop, patches
from stoker._doctor.trials import forks
from stoker._doctor.trials.old_files import OldFiles

_MOST_LOADERS = 4
_NAP = 0.1


def follow(folder: str, doctor: int) -> None:
    """From now on, set aside a copy of each loader. `doctor` is the process that may ask."""
    if forks.CAN_FORK:
        loop.on_first_pass.append(functools.partial(_set_aside, folder, doctor))


@contextlib.contextmanager
def following(folder: str) -> Iterator[None]:
    """The same for a while, where this process is the doctor."""
    earlier = loop.on_first_pass[:]
    loop.on_first_pass.clear()
    follow(folder, os.getpid())
    try:
        yield
    finally:
        loop.on_first_pass[:] = earlier


def _set_aside(folder: str, doctor: int, watcher: loop.Loop, number: int, loader: Any) -> None:
    def fork_again() -> None:  # So that the copy is no child of the script's.
        if os.fork():
            return
        patches.switch_to(None)
        _answer(folder, doctor, number, loader)

    if not watcher.rank and len(watcher.known) <= _MOST_LOADERS:
        os.waitpid(group := forks.start(fork_again), 0)
        trace.send(folder, "reserve", {"loader": number, "group": group})


def _answer(folder: str, doctor: int, number: int, loader: Any) -> None:
    while not os.path.exists(path := trace.question_file(folder, number)):
        if not (os.path.isdir(folder) and psutil.pid_exists(doctor)):
            return
        time.sleep(_NAP)
    try:
        from stoker._doctor.trials.pace import pace_under

        # A dataset that deletes or rewrites what it reads must not do so for a trial.
        sys.addaudithook(OldFiles(folder, os.stat(path).st_ctime_ns).refuse)
        os.environ.pop(trace.FOLDER_VARIABLE, None)
        with open(path, encoding="utf-8") as file:
            trials, seconds = json.load(file)
        pace = None
        for name, settings in trials.items():  # The one with a cache is the last.
            pace = pace_under(loader, settings, seconds, pace)
            figures = pace.batch_seconds, pace.share_of_cores
            trace.send(folder, "trial", {"loader": number, "name": name, "figures": figures})
    finally:
        trace.send(folder, "trials_ended", {"loader": number})
