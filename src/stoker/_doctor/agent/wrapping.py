"""Replaces functions by wrappers, and can put them back."""

import functools
from collections.abc import Callable
from typing import Any

from stoker._doctor.agent import state

_MISSING = object()

replaced: list[tuple[Any, str, Any]] = []


def replace(owner: Any, name: str, make: Callable[[Any], Any], mark: object = None) -> None:
    """Put `make(original)` in the original's place, unless that has been done."""
    original, mark = getattr(owner, name), mark or make
    if getattr(original, "_stoker_doctor", None) is mark:
        return
    wrapper = functools.wraps(original)(make(original))
    wrapper._stoker_doctor = mark  # type: ignore[attr-defined]
    before = vars(owner).get(name, _MISSING)
    # A class method or a built-in takes no instance, so its wrapper must not either.
    unbound = isinstance(owner, type) and hasattr(original, "__self__")
    setattr(owner, name, staticmethod(wrapper) if unbound else wrapper)
    replaced.append((owner, name, before))


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Have `around(agent, original, *arguments)` stand in. Too slow for every batch."""

    def make(original: Any) -> Any:
        def wrapper(*arguments: Any, **options: Any) -> Any:
            if state.current is None:
                return original(*arguments, **options)
            return around(state.current, original, *arguments, **options)

        return wrapper

    replace(owner, name, make, around)


def restore() -> None:
    while replaced:
        owner, name, original = replaced.pop()
        if original is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
