"""The doctor's part inside each watched process: it measures, and judges nothing."""

import os
import time

from stoker._launch.hooks import after_import

HOOK = f"{__name__}:hook"
IMPORTED_AT = time.monotonic()


def hook() -> None:
    """Run as each interpreter starts. A process that never imports torch pays for nothing more."""
    after_import("torch", _start)


def _start() -> None:
    from stoker._doctor import trace
    from stoker._doctor.agent import patches

    folder = os.environ.get(trace.FOLDER_VARIABLE, "")
    if trace.is_ours(folder):
        patches.activate(folder)
