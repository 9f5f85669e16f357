"""The class that `install` puts beneath loaders that were written for torch's DataLoader."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader as StockLoader

from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import options_of
from stoker._loader import data_loader, fallback


class _Option:
    """A descriptor that shows an option, unless the loader's own code uses its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        return self if loader is None else getattr(options_of(loader), self._name)


class AdoptedLoader(data_loader.DataLoader[Any]):
    """stoker's loader, for code that asked for torch's.

    It keeps its options apart, since such code may have a `device` or `backend` of its own.
    """

    threads, memory, on_error, speedups = _Option(), _Option(), _Option(), _Option()
    skip_limit = _Option()

    _stoker_is_adopted = True


# Messages, logs and pickles show the name that the user wrote.
DataLoader = AdoptedLoader
AdoptedLoader.__name__ = AdoptedLoader.__qualname__ = "DataLoader"
_ADDED_NAMES = frozenset(dir(AdoptedLoader)) - frozenset(dir(StockLoader))


def is_adopted(loader: object) -> bool:
    """Whether it was written as torch's loader, and is stoker's only through `install`."""
    return issubclass(type(loader), AdoptedLoader)


def resumes_unasked(loader: Any) -> bool:
    """Whether resuming is sure to work, and at once, for a script that did not ask for it."""
    position = loader_state_of(loader).resume.position
    order = None if position is None else position.order
    plain = type(loader).__iter__ is data_loader.DataLoader.__iter__
    return plain and order is not None and order.predictable


def take_after(rebuilt: Any, model: Any, *, stands_in: bool) -> None:
    """Finish a framework's copy of `model`, which may from now on be run in its place."""
    data_loader.choose_options(rebuilt, options_of(model))
    ours, theirs = loader_state_of(rebuilt).setup, loader_state_of(model).setup
    ours.made_at, ours.splits_ranks = theirs.made_at or ours.made_at, theirs.splits_ranks
    ours.is_prefetch_chosen, ours.auto_workers = theirs.is_prefetch_chosen, theirs.auto_workers
    if stands_in:
        loader_state_of(model).stand_in = weakref.ref(rebuilt)


def class_to_make(kind: Any) -> Any:
    """What a call of `kind`, torch's loader or a subclass, is to return an instance of."""
    if kind is StockLoader:
        return AdoptedLoader
    if not issubclass(kind, data_loader.DataLoader) and not fallback.applies_to_class(kind):
        _rebase(kind)
    return kind


def _rebase(kind: type) -> None:
    later = kind.__mro__[kind.__mro__.index(StockLoader) + 1 :]
    for owner in later:
        if hidden := [name for name in vars(owner) if name in _ADDED_NAMES]:
            fallback.announce(kind, f"stoker's {hidden[0]} would hide {owner.__name__}'s")
            return
    try:
        for owner in reversed(kind.__mro__):
            if StockLoader in owner.__bases__:
                bases = (AdoptedLoader if base is StockLoader else base for base in owner.__bases__)
                owner.__bases__ = tuple(bases)
    except TypeError:
        fallback.announce(kind, "its base classes cannot be changed")


def iterate_adopted(loader: Any, stock_iter: Callable[[Any], Any]) -> Any:
    """In place of torch's `__iter__`: a loader may be older than `install`, or call it by name."""
    if not isinstance(loader, data_loader.DataLoader):
        loader.__class__ = class_to_make(type(loader))
    if not isinstance(loader, data_loader.DataLoader) or data_loader.uses_stock_engine(loader):
        return stock_iter(loader)
    return data_loader.DataLoader.__iter__(loader)
