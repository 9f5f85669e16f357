"""stoker's errors and its warning. Tools tell the errors apart by their classes."""

import os
import sys
import warnings
from collections.abc import Callable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_DATA = os.path.join("torch", "utils", "data", "")


class StokerError(RuntimeError):
    """A failure that stoker itself found. The message names the cause."""

    __module__ = "stoker"


class LoaderTimeoutError(StokerError):
    """No worker made progress within the loader's `timeout`."""


class UnpicklableError(StokerError):
    """Something cannot be sent to a worker. `path`, if known, is such as "dataset.lock"."""

    def __init__(self, message: str, *, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class WorkerStartError(StokerError):
    """A worker process could not rebuild the dataset."""


class StokerWarning(UserWarning):
    """Something is wrong or slow, and the job goes on. The message names the fix."""

    __module__ = "stoker"


_redirect: Callable[[str], None] | None = None


def redirect_warnings(receiver: Callable[[str], None] | None) -> None:
    """A worker hands its warnings to the training process instead of raising them."""
    global _redirect
    _redirect = receiver


def warn(message: str) -> None:
    """Raise a `StokerWarning` that points at the caller's own line."""
    if _redirect is not None:
        _redirect(message)
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_PACKAGE) or _TORCH_DATA in frame.f_code.co_filename
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StokerWarning, stacklevel=level)
