"""Running a command until its loaders have been tried out, and passing the results on."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker._doctor import trace
from stoker._doctor.trials.hook import FOLDER_VARIABLE, HOOK, TASK_VARIABLE
from stoker._launch.hooks import hooked_environment
from stoker._launch.process import CommandProcess
from stoker._util.errors import StokerError

_LONGEST_TRIALS = 300.0


def results_of(
    command: Sequence[str], task: str, variables: Mapping[str, str], linger: float
) -> Iterator[dict[str, Any]]:
    """The script gets `linger` more seconds after its first loaders, in which to make others."""
    with tempfile.TemporaryDirectory(prefix="stoker-trials-", ignore_cleanup_errors=True) as folder:
        variables = {**variables, FOLDER_VARIABLE: folder, TASK_VARIABLE: task}
        with CommandProcess(command, hooked_environment(HOOK, variables)) as child:
            stop, begun, count = None, None, 0
            while True:
                has_ended = child.wait(0.05) is not None
                for message in trace.receive(folder):
                    if message["kind"] == "result":
                        count += 1
                        yield message
                    elif "error" in message:
                        raise StokerError(f"a loader could not be tried out: {message['error']}")
                    elif message["kind"] == "begun":
                        begun = time.monotonic()
                    else:
                        begun, stop = None, stop or time.monotonic() + linger
                if child.signals:
                    raise KeyboardInterrupt
                if begun and (has_ended or time.monotonic() - begun > _LONGEST_TRIALS):
                    raise StokerError("the script ended or hung while a loader was tried out")
                if has_ended and not count:
                    raise StokerError(
                        f"the command ended with status {child.status} before it iterated over "
                        "any DataLoader"
                    )
                if has_ended or (stop and not begun and time.monotonic() >= stop):
                    return
