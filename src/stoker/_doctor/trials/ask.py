"""The doctor's side of `reserve.py`: asking the loaders' copies for trials, and ending them."""

import contextlib
import json
import os
import signal
import time
from collections.abc import Callable

from stoker._doctor import trace
from stoker._doctor.findings.gains import trials_for
from stoker._doctor.findings.prescription import settings_to_try
from stoker._doctor.report import Report
from stoker._doctor.run import Loader, Run
from stoker._system.files import replace_file

_PATIENCE = 60.0
_NAP = 0.1


def time_the_advice(run: Run, folder: str, seconds: float, gives_up: Callable[[], bool]) -> None:
    """Add to a run that is over how quick its slow loaders are with the flags that may help."""
    prescription = Report(run).prescription
    trials = trials_for(run, settings_to_try(prescription)) if prescription else {}
    for number, settings in trials.items():
        loader, deadline = run.loaders[number], time.monotonic() + _PATIENCE
        question = json.dumps([settings, seconds / len(trials)]).encode()
        replace_file(trace.question_file(folder, number), [question])
        while not ("trials_ended" in loader.notes or time.monotonic() > deadline or gives_up()):
            time.sleep(_NAP)
            for message in trace.receive(folder):
                if message["kind"] in ("trial", "trials_ended"):
                    run.fold(message)
        _end_copy(loader)


def dismiss(run: Run) -> None:
    for loader in run.loaders.values():
        _end_copy(loader)


def _end_copy(loader: Loader) -> None:
    if note := loader.notes.pop("reserve", None):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(note["group"], signal.SIGKILL)
