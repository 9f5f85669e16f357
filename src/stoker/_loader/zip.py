"""`Zip`: one batch from each of several loaders per step."""

from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Literal

from torch.utils.data import DataLoader as StockLoader

from stoker._checkpoint import zip_state
from stoker._checkpoint.checkpointer import Checkpointer
from stoker._checkpoint.zip_state import ZipPosition
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import index_sampler_of, options_of
from stoker._engine.zip_iterator import ZipIterator, settings_in_zip
from stoker._loader import summary
from stoker._loader.data_loader import DataLoader, uses_stock_engine
from stoker._sampling import samplers
from stoker._sampling.source_batches import chosen_sampler
from stoker._util import torch_private
from stoker._util.errors import StokerError


class Zip:
    """Each step is a list, or a dict, with a batch from every loader.

    The loaders share one pool of workers and one memory budget. With `mode="shortest"` an epoch
    ends with the shortest loader; with "cycle" it ends with the longest, and the others restart.
    """

    __module__ = "stoker"

    def __init__(
        self,
        loaders: Iterable[Any] | Mapping[Any, Any],
        *,
        mode: Literal["shortest", "cycle"] = "shortest",
    ) -> None:
        if mode not in ("shortest", "cycle"):
            raise ValueError(f'mode must be "shortest" or "cycle", not {mode!r}')
        if isinstance(loaders, StockLoader):
            raise TypeError("Zip takes a list or dict of loaders, not a single loader")
        named = dict(loaders if isinstance(loaders, Mapping) else enumerate(loaders))
        if not named:
            raise ValueError("Zip needs at least one loader")
        seen: dict[int, Any] = {}
        for name, loader in named.items():
            if not isinstance(loader, StockLoader):
                raise TypeError(f"loader {name!r} is a {type(loader).__name__}, not a DataLoader")
            if (earlier := seen.setdefault(id(loader), name)) != name:
                raise ValueError(f"loaders {earlier!r} and {name!r} are the same object; make two")
        self._names = list(named)
        self._loaders: list[StockLoader[Any]] = list(named.values())
        self._keyed = isinstance(loaders, Mapping)
        self._mode = mode
        self._progress: ZipPosition | None = None
        self._resumes = False
        self._iterator: ZipIterator | None = None  # Only with persistent workers.

    def __len__(self) -> int:
        return (min if self._mode == "shortest" else max)(map(len, self._loaders))

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_unsharded()
        if not self._resumes or self._progress is None:
            self._progress = ZipPosition.fresh(len(self._loaders))
        self._resumes = False
        iterator = self._iterator or ZipIterator(
            dict(zip(self._names, self._loaders, strict=True)),
            list(map(_is_ours, self._loaders)),
            self._keyed,
            self._mode,
            loader_state_of(self),
        )
        iterator.begin(self._progress)
        for loader in filter(_is_ours, self._loaders):
            summary.follow(loader, options_of(loader))
        self._iterator = iterator if iterator.persistent else None
        return iterator

    def _warn_if_unsharded(self) -> None:
        notices, world = loader_state_of(self).notices, samplers.rank_and_world()[1]
        for name, loader in zip(self._names, self._loaders, strict=True):
            if world > 1 and samplers.is_unsharded(chosen_sampler(index_sampler_of(loader))):
                notices.once(
                    "unsharded",
                    f"Loader {name!r} of this Zip is not sharded, so each of the {world} ranks "
                    "reads all of its samples. Give every loader a DistributedSampler.",
                )
        notices.flush()

    @property
    def sampler(self) -> Any:
        """`zip.sampler.set_epoch(n)` reaches every loader's sampler. Lightning calls it."""
        return SimpleNamespace(set_epoch=self._set_epoch)

    def _set_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            wrapped = (*samplers.layers(loader.batch_sampler), loader.sampler)
            for sampler in {id(one): one for one in wrapped}.values():
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(epoch)

    def _checkpointers(self) -> dict[Any, Checkpointer]:
        members = zip(self._names, self._loaders, settings_in_zip(self._loaders), strict=True)
        return {name: one.checkpointer(loader_state_of(loader)) for name, loader, one in members}

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands. After an epoch's last step, that is the next epoch's start."""
        return self._stoker_state(False)

    def _stoker_state(self, end_epoch: bool) -> dict[str, Any]:
        if not all(map(_is_ours, self._loaders)):
            # A checkpoint can still be written. Loading this says what is wrong.
            return zip_state.header(self._mode)
        return zip_state.save(self._checkpointers(), self._mode, self._progress, end_epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty one means a fresh start."""
        members, progress = self._checkpointers(), None
        states: list[Any] = [None] * len(members)
        if not isinstance(state, Mapping) or state:
            for name, loader in zip(self._names, self._loaders, strict=True):
                if not _is_ours(loader):
                    raise StokerError(
                        f"loader {name!r} has an iterator of its own, so it cannot resume"
                    )
            progress, states = zip_state.read(members, self._mode, state)
        if self._iterator is not None:  # Persistent workers have seeds of their own by now.
            self._iterator.close()
            self._iterator = None
        for member, one in zip(members.values(), states, strict=True):
            member.adopt(one)
        self._progress, self._resumes = progress, progress is not None

    def close(self) -> None:
        """Stop the workers and free shared memory. Batches stay valid, and the Zip usable."""
        self._iterator = None
        loader_state_of(self).close()
        for loader in self._loaders:
            loader_state_of(loader).close()

    def __enter__(self) -> "Zip":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _is_ours(loader: StockLoader[Any]) -> bool:
    """Whether stoker's engine can stand in for the loader's `__iter__`."""
    plain = type(loader).__iter__ in (DataLoader.__iter__, StockLoader.__iter__)
    return plain and not uses_stock_engine(loader) and not torch_private.has_own_iterator(loader)
