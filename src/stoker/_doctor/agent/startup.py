"""The hook that `stoker doctor` has each interpreter run as it starts."""

import os

from stoker._launch.hooks import after_import

HOOK = f"{__name__}:hook"


def hook() -> None:
    """Start the agent once torch is imported. Any other process pays for nothing more."""
    after_import("torch", _start)


def _start() -> None:
    from stoker._doctor.agent import patches
    from stoker._doctor.trace import FOLDER_VARIABLE

    patches.activate_if_ours(os.environ.get(FOLDER_VARIABLE, ""))
