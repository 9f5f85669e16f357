"""Helpers that keep a Ctrl-C alive in weak references' callbacks and `__del__`.

A signal's handler runs in whatever Python code comes next. As a batch dies that is often such a
callback, where Python would only print its KeyboardInterrupt or SystemExit.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Generator
from typing import Any

INTERRUPTS = KeyboardInterrupt, SystemExit


def raised_when_dropped(error: BaseException) -> object:
    """An object that raises `error` in this thread when it is dropped, for a callback to return.

    Dropping it runs no Python code, so the error arrives in the code that the callback interrupted.
    """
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
    """A callback for one weak reference, which calls `action(argument)` and loses no interrupt.

    A function could be interrupted before its `try`. A generator can wait inside one.
    """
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
