"""Twins of a loader, on torch's engine and on stoker's, whose runs leave the original as it was."""

import contextlib
import copy
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader as StockLoader

from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import index_sampler_of, options_of, read_settings
from stoker._inspect.objects import attributes, is_library
from stoker._inspect.walk import walk
from stoker._loader.data_loader import DataLoader, choose_options
from stoker._rng import generators
from stoker._sampling import samplers
from stoker._sampling.mix import Mix
from stoker._sampling.sampler_iterator import SamplerIterator
from stoker._util import torch_private
from stoker._util.errors import StokerWarning

PATIENCE = 25  # Seconds for one batch, where torch's loader might hang.
_CONTAINERS = list, deque, set, dict, defaultdict, OrderedDict


def _twin(loader: Any, kind: Any, workers: int | str | None) -> Any:
    twin = object.__new__(kind)
    own = {k: v for k, v in vars(loader).items() if k != "_loader_state"}
    count = loader.num_workers if workers is None else workers
    vars(twin).update(own, num_workers=count, pin_memory=False, in_order=True, _iterator=None)
    vars(twin).update(timeout=PATIENCE if count else 0, prefetch_factor=loader.prefetch_factor or 2)
    loader_state_of(twin).setup.is_untouched = True
    return twin


def on_stoker(loader: Any, workers: int | str | None = None, **options: Any) -> DataLoader[Any]:
    twin = _twin(loader, DataLoader, workers)
    choose_options(twin, replace(options_of(loader), device=None, even_ranks=None, **options))
    return twin


def on_torch(loader: Any) -> "TorchTwin":
    twin = _twin(loader, StockLoader, None)
    if isinstance(loader.dataset, Mix) and index_sampler_of(loader) is not None:
        spec = read_settings(loader).spec
        keys = _MixKeys(loader.dataset, index_sampler_of(loader), spec.batched)
        vars(twin).update({"batch_sampler" if spec.batched else "sampler": keys})
        vars(twin).update(collate_fn=spec.collate_fn)
    return TorchTwin(twin)


class _MixKeys:
    """A sampler that asks a Mix for the samples that stoker's loader would."""

    def __init__(self, mix: Mix, index_sampler: Any, batched: bool) -> None:
        self._arguments = index_sampler, batched, mix, 0

    def __iter__(self) -> Iterator[Any]:
        (order := SamplerIterator(*self._arguments)).open()
        while (index_batch := order.pull()) is not None:
            yield index_batch.keys


class TorchTwin:
    """torch's own engine over a loader's settings, even after `stoker.install()`."""

    def __init__(self, loader: Any) -> None:
        self._loader, self.num_workers = loader, loader.num_workers
        self._iterator: Any = None

    def __iter__(self) -> Iterator[Any]:
        if self._iterator is not None and self._loader.persistent_workers:
            self._iterator._reset(self._loader)
        else:
            self._iterator = torch_private.stock_iterator(self._loader)
        return self._iterator

    def close(self) -> None:
        getattr(self._iterator, "_shutdown_workers", bool)()
        self._iterator = None


@contextlib.contextmanager
def trial(loader: Any, twin: Any, keeps_cache: bool = False) -> Iterator[Any]:
    """A context for a twin's run. It puts back generators, attributes and their containers."""
    layers = list(samplers.layers(index_sampler_of(loader)))
    roots = {"dataset": loader.dataset, "collate_fn": loader.collate_fn, "samplers": layers}
    nodes = list(walk(roots | {"own": loader.generator}, budget=2000, share=16))
    found = [node.value for node in nodes]
    private = {str(id(one)): one for one in found if generators.is_private(one)}
    owners = [one for one in found if hasattr(type(one), "__getitem__")]
    users = [one for one in found if not is_library(type(one).__module__)]
    held = [value for one in users for value in attributes(one).values()]
    held += [node.value for node in nodes if len(node.path) == 1]  # Global variables.
    held += map(attributes, [loader.dataset, *owners, *users, *layers])
    before = {id(one): (one, copy.copy(one)) for one in held if type(one) in _CONTAINERS}
    with generators.preserved({**generators.GLOBALS, **private}), warnings.catch_warnings():
        warnings.simplefilter("ignore", StokerWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        try:
            yield twin
        finally:
            if keeps_cache:
                loader_state_of(twin).rewind()
                torch_private.take_persistent_iterator(twin)
            else:
                twin.close()
            for container, saved in before.values():
                _put_back(container, saved)


def _put_back(container: Any, saved: Any) -> None:
    if isinstance(container, dict):  # Never emptied, since another thread may be reading it.
        for key in container.keys() - saved.keys():
            del container[key]
        container.update(saved)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
