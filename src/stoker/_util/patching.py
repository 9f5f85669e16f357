"""Puts a wrapper around another package's function or method."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any


def divert(function: Any, around: Callable[..., Any]) -> None:
    """From now on a call of `function` is `around(original, *arguments, **options)`.

    The function is changed in place, since `from accelerate import skip_first_batches` may have
    run anywhere before stoker was imported. It must have no closure.
    """
    function = inspect.unwrap(function)  # Another package may have wrapped it first.
    original = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    function.__code__, function.__defaults__ = _diverted.__code__, None
    function.__kwdefaults__ = {"_stoker_target": functools.partial(around, original)}
    function.__wrapped__ = original


def _diverted(*arguments: Any, _stoker_target: Any, **options: Any) -> Any:
    return _stoker_target(*arguments, **options)


def wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    """From now on the method is `around(original, self, *arguments, **options)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    setattr(owner, name, method)
