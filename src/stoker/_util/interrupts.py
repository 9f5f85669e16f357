"""Keeping Ctrl-C alive where Python drops exceptions: in weak references' callbacks and `__del__`.

A signal's handler runs in whatever Python code comes next. As a batch dies that is often such a
callback, and its KeyboardInterrupt or SystemExit would only be printed.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Generator
from typing import Any

INTERRUPTS = KeyboardInterrupt, SystemExit


def raised_when_dropped(error: BaseException) -> object:
    """For a callback to return. Dropping it runs no Python code, so the caller gets the error."""
    kind: Any = type(error)
    if error.args:  # Only a class can be raised in this way.
        initialise = functools.partialmethod(kind.__init__, *error.args)
        kind = type(kind.__name__, (kind,), {"__init__": initialise, "__module__": kind.__module__})
    schedule = functools.partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc,
        ctypes.c_ulong(threading.get_ident()),
        ctypes.py_object(kind),
    )
    return type("Interrupt", (), {"__del__": staticmethod(schedule)})()


def callback(action: Callable[[Any], None], argument: Any) -> Callable[[Any], object]:
    """For one weak reference. A function could be interrupted before its `try`; a generator not."""
    steps = _call_once(action, argument)
    next(steps)
    return steps.send


def _call_once(action: Callable[[Any], None], argument: Any) -> Generator[object, Any, None]:
    is_waiting = has_begun = False
    outcome = None
    try:
        is_waiting = True
        yield None
        has_begun = True
        action(argument)
    except INTERRUPTS as error:
        if not is_waiting:
            raise
        if not has_begun:
            action(argument)
        outcome = [raised_when_dropped(error)]
    del action, argument
    yield outcome and outcome.pop()
