"""Finds the loaders that rely on torch's own iterator, and must keep it."""

import functools
import inspect
import multiprocessing.context
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from stoker._engine.loader_state import loader_state_of
from stoker._inspect.objects import names_in
from stoker._util import torch_private
from stoker._util.torch_private import ITERATOR_INTERNALS, ITERATOR_MAKERS

_announced: set[str] = set()


def applies(loader: Any) -> bool:
    is_reached_into = loader_state_of(loader).setup.is_reached_into
    return is_reached_into or applies_to_class(type(loader)) or _has_own_context(loader)


def _has_own_context(loader: Any) -> bool:
    """Its "processes" may be anything, such as threads, and only torch's engine uses them."""
    context = getattr(loader, "multiprocessing_context", None)
    if context is None or not loader.num_workers:
        return False
    is_known = type(context).__module__ == multiprocessing.context.__name__
    if is_known and not vars(context).keys() & {"Process", "Queue"}:
        return False
    announce(type(loader), f"its multiprocessing_context is a {type(context).__name__} of its own")
    return True


def applies_to_class(kind: type) -> bool:
    if reason := relies_on_torch(kind):
        announce(kind, reason)
    return reason is not None


def check_caller(loader: Any) -> None:
    """Announce why a loader that was written for torch stays on its engine, if it does.

    The function that asks for an iterator may itself be about to reach into it.
    """
    if torch_private.is_datapipe(loader.dataset):
        announce(type(loader), "its dataset is a DataPipe")
    frame = sys._getframe()
    while frame.f_back and _is_ours(frame.f_globals.get("__name__")):
        frame = frame.f_back
    code = frame.f_code
    if names := ITERATOR_INTERNALS.intersection(code.co_names):
        loader_state_of(loader).setup.is_reached_into = True
        announce(type(loader), f"{code.co_filename} uses its iterator's private {min(names)}")


def announce(kind: type, reason: str) -> None:
    """Print once why a loader stays on torch's engine. Filters could hide or raise a warning."""
    line = f"stoker: {kind.__name__} stays on torch's stock loader, because {reason}."
    if line not in _announced:
        _announced.add(line)
        print(line, file=sys.stderr, flush=True)


def _is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == "stoker"


@functools.lru_cache(maxsize=32)
def relies_on_torch(kind: type) -> str | None:
    """The reason why a class of loader needs torch's iterator, if it does."""
    for owner in kind.__mro__:
        if owner in DataLoader.__mro__ or _is_ours(owner.__module__):
            continue
        for name in torch_private.LOADER_EXTENSION_POINTS:
            if name in vars(owner):
                return f"it overrides torch's private {name}"
        for function in _methods(owner):
            if used := _private_name(function, kind, follow=True):
                return f"its {function.__name__} uses torch's private {used}"
    return None


def _private_name(function: types.FunctionType, owner: type, follow: bool) -> str | None:
    """`follow` also looks at the helpers that the function takes from its own module."""
    for name in names_in(function.__code__):
        is_own = hasattr(owner, name) and not hasattr(DataLoader, name)
        if (name in ITERATOR_INTERNALS or name in ITERATOR_MAKERS) and not is_own:
            return name
        helper = function.__globals__.get(name)
        if isinstance(helper, type) and issubclass(helper, torch_private.STOCK_ITERATOR):
            if helper is not torch_private.STOCK_ITERATOR:
                return "iterator class"
        elif follow and isinstance(helper, type | types.FunctionType):
            home = helper if isinstance(helper, type) else owner
            if helper.__module__ != function.__module__ or home in owner.__mro__[1:]:
                continue
            for inner in _methods(helper) if isinstance(helper, type) else [helper]:
                if found := _private_name(inner, home, follow=False):
                    return found
    return None


def _methods(owner: type) -> Iterator[types.FunctionType]:
    for member in list(vars(owner).values()):
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, types.FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(function)  # type: ignore[arg-type]
        if isinstance(function, types.FunctionType):
            yield function
