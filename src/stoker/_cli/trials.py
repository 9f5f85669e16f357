"""Running a command until its loaders have been tried out, and passing the results on."""

import contextlib
import os
import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import psutil

from stoker._doctor import trace
from stoker._doctor.trials.hook import FOLDER_VARIABLE, HOOK, START_VARIABLE, TASK_VARIABLE, mark_of
from stoker._launch.hooks import hooked_environment
from stoker._launch.sealed import sealed
from stoker._util.errors import StokerError

_LONGEST_TRIALS = 300.0


def results_of(
    command: Sequence[str], task: str, variables: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """The result for each loader. Its `stop` says where the script was stopped."""
    with tempfile.TemporaryDirectory(prefix="stoker-trials-", ignore_cleanup_errors=True) as folder:
        variables = {**variables, FOLDER_VARIABLE: folder, TASK_VARIABLE: task}
        variables[START_VARIABLE] = str(time.time_ns())
        with sealed(command, hooked_environment(HOOK, variables)) as child:
            begun = None
            while True:
                time.sleep(0.05)
                status = child.poll()
                for message in trace.receive(folder):
                    if "error" in message:
                        raise StokerError(message["error"])
                    if message["kind"] == "ended":
                        return
                    if message["kind"] == "begun":
                        begun = time.monotonic()
                    else:
                        yield message
                if begun and (status is not None or time.monotonic() - begun > _LONGEST_TRIALS):
                    raise StokerError("the script ended or hung while a loader was tried out")
                if status is not None:
                    raise StokerError(
                        f"the command ended with status {status if status >= 0 else 128 - status} "
                        "before it iterated over any DataLoader"
                    )
                _refuse_unhooked(child.pid, folder)


def _refuse_unhooked(pid: int, folder: str) -> None:
    """Nothing would stop a process that imports torch without the hook. macOS does not tell."""
    with contextlib.suppress(psutil.Error, AttributeError):
        process = psutil.Process(pid)
        if not any("torch_python" in one.path for one in process.memory_maps()):
            for child in process.children():
                _refuse_unhooked(child.pid, folder)
        elif not os.path.exists(mark_of(folder, pid)):
            raise StokerError(
                f"`{shlex.join(process.cmdline()):.200}` was stopped as it imported torch, since "
                "stoker's hook did not reach it. Add to PYTHONPATH instead of replacing it, and "
                "start Python without -I, -E and -S."
            )
