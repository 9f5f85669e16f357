"""The hook that `stoker doctor` has each interpreter run as it starts."""

import os

from stoker._doctor import agent, trace  # noqa: F401 (the agent notes when it is imported)
from stoker._launch.hooks import after_import

HOOK = f"{__name__}:hook"
DOCTOR_VARIABLE = "STOKER_DOCTOR_PID"


def hook() -> None:
    """Start the agent once torch is imported. Any other process pays for nothing more."""
    if trace.is_ours(folder := os.environ.get(trace.FOLDER_VARIABLE, "")):
        trace.send(folder, "python", {})
        after_import("torch", lambda: _start(folder))


def _start(folder: str) -> None:
    from stoker._doctor.agent import patches
    from stoker._doctor.trials import reserve

    patches.activate_if_ours(folder)
    reserve.follow(folder, int(os.environ[DOCTOR_VARIABLE]))
