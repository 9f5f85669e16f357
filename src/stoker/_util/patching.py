"""Ways to change another package's functions and settings, for good or for a while."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

_MISSING = object()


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


def wrap(
    owner: Any, name: str, around: Callable[..., Any], undo: contextlib.ExitStack | None = None
) -> None:
    """Make a class's or module's function `around(original, *arguments, **options)`.

    That holds until `undo` is closed, or for good. The same `around` is never applied twice.
    """
    original = getattr(owner, name)
    applied = getattr(original, "_stoker_wrappers", ())
    if around in applied:
        return

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    vars(wrapper)["_stoker_wrappers"] = (*applied, around)
    # A class method or a built-in takes no instance, so its wrapper must not either.
    is_bound = isinstance(owner, type) and hasattr(original, "__self__")
    replacement = staticmethod(wrapper) if is_bound else wrapper
    if undo is None:
        setattr(owner, name, replacement)
    else:
        undo.enter_context(attribute_set(owner, name, replacement))


@contextlib.contextmanager
def attribute_set(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A context in which an attribute has another value."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


@contextlib.contextmanager
def items_set(mapping: MutableMapping[Any, Any], values: Mapping[Any, Any]) -> Iterator[None]:
    """A context in which a mapping, such as `os.environ`, holds `values`."""
    before = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            mapping.pop(key, None)
        mapping.update(before)
