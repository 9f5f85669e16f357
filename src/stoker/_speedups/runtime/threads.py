"""Carrying a sample's scope to the threads that it starts, and to the work that it gives a pool."""

import functools
import sys
import threading
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stoker._speedups.runtime.scope import current, libraries_alone
from stoker._util.patching import Patch, wrapper_of


def _in_this_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for another thread to call in the scope that this one is in now."""
    sample, skips_cache = current.sample, current.skips_cache
    sample.rows = None  # What another thread makes may never reach the batch.
    sample.has_threads = True

    def call(*arguments: Any, **options: Any) -> Any:
        outer = current.sample, current.skips_cache
        current.sample, current.skips_cache = sample, skips_cache
        if (cache := sample.cache) is not None:
            cache.begin(0)
        try:
            return function(*arguments, **options)
        finally:
            sample.finish(threading.get_ident())  # Or the threads' work would fall to one of them.
            current.sample, current.skips_cache = outer

    return call


def _run(thread: threading.Thread) -> None:
    del thread.run
    thread.run()


def _start(original: Any, thread: Any) -> Any:
    is_loading = current.sample.is_fast or current.sample.cache is not None
    if is_loading and thread.ident is None and "run" not in vars(thread):
        thread.run = types.MethodType(_in_this_scope(_run), thread)
    return original(thread)


def _submit(original: Any, pool: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
    interpreters = sys.modules.get("concurrent.futures.interpreter")  # Their pool pickles its work.
    is_loading = current.sample.is_fast or current.sample.cache is not None
    if is_loading and not isinstance(pool, getattr(interpreters, "InterpreterPoolExecutor", ())):
        function = _in_this_scope(function)
    with libraries_alone(False):  # A thread that the pool starts now will also work for others.
        return original(pool, function, *arguments, **options)


PATCHES = (
    Patch(threading.Thread, "start", functools.partial(wrapper_of, around=_start)),
    Patch(ThreadPoolExecutor, "submit", functools.partial(wrapper_of, around=_submit)),
)
