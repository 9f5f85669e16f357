"""The class that `install` puts beneath loaders that were written for torch's DataLoader."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader as StockLoader

from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import DEFAULT_OPTIONS, flagged_options
from stoker._loader import data_loader, fallback
from stoker._util import torch_private


class _Option:
    """A descriptor that shows an option, unless the loader's own code uses its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        return self if loader is None else loader._stoker_options()[self._name]


class AdoptedLoader(data_loader.DataLoader[Any]):
    """stoker's loader, for code that asked for torch's.

    It keeps its options apart, since such code may have a `device` or `backend` of its own.
    """

    threads, memory, on_error, speedups = _Option(), _Option(), _Option(), _Option()
    skip_limit = _Option()

    @property
    def _stoker_shares_cache(self) -> bool:  # type: ignore[override]
        """`stoker run --cache` is for the whole script, which may make a loader for each epoch."""
        return not self._stoker_chosen.keys() & {"cache", "cache_path"}

    def _stoker_options(self) -> dict[str, Any]:
        return {**flagged_options(), **self._stoker_chosen}

    def _stoker_set_options(self, options: Mapping[str, Any]) -> None:
        self._stoker_chosen = {k: v for k, v in options.items() if v != DEFAULT_OPTIONS[k]}

    def _stoker_resumes_unasked(self) -> bool:
        """Whether resuming is sure to work, and at once. The script did not ask for it."""
        position = loader_state_of(self).resume.position
        order = None if position is None else position.order
        plain = type(self).__iter__ is data_loader.DataLoader.__iter__
        return plain and order is not None and order.predictable

    def _stoker_before_iter(self) -> None:
        fallback.check_caller(self)
        if torch_private.is_datapipe(self.dataset):
            fallback.announce(type(self), "its dataset is a DataPipe")


# Messages, logs and pickles show the name that the user wrote.
DataLoader = AdoptedLoader
AdoptedLoader.__name__ = AdoptedLoader.__qualname__ = "DataLoader"
_ADDED_NAMES = frozenset(dir(AdoptedLoader)) - frozenset(dir(StockLoader))


def is_adopted(loader: object) -> bool:
    """Whether it was written as torch's loader, and is stoker's only through `install`."""
    return issubclass(type(loader), AdoptedLoader)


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
