"""`Zip`: one batch from each of several loaders per step."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader as StockLoader

from stoker import _torch_private
from stoker._engine import checkpoint
from stoker._engine.ledger import ledger_of
from stoker._engine.settings import read_settings
from stoker._engine.zip_iterator import Progress, ZipIterator, at_end
from stoker._errors import StokerError
from stoker._loader import DataLoader, uses_stock_engine
from stoker._order import samplers, stored

_FORMAT = "stoker.Zip"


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
        self._progress: Progress | None = None
        self._resumes = False
        self._iterator: ZipIterator | None = None  # Only with persistent workers.

    def __len__(self) -> int:
        return (min if self._mode == "shortest" else max)(map(len, self._loaders))

    def __iter__(self) -> Iterator[Any]:
        self._warn_if_unsharded()
        if not self._resumes or self._progress is None:
            self._progress = Progress([0] * len(self._loaders), [0] * len(self._loaders))
        self._resumes = False
        iterator = self._iterator or ZipIterator(
            dict(zip(self._names, self._loaders, strict=True)),
            list(map(_is_ours, self._loaders)),
            self._keyed,
            self._mode,
            ledger_of(self),
        )
        iterator.begin(self._progress)
        self._iterator = iterator if iterator.persistent else None
        return iterator

    def _warn_if_unsharded(self) -> None:
        notices, world = ledger_of(self).notices, samplers.rank_and_world()[1]
        for name, loader in zip(self._names, self._loaders, strict=True):
            sampler = samplers.unbatched(read_settings(loader).index_sampler)
            whole = type(sampler) in (
                torch.utils.data.RandomSampler,
                torch.utils.data.SequentialSampler,
            )
            if world > 1 and whole:
                notices.once(
                    "unsharded",
                    f"Loader {name!r} of this Zip is not sharded, so each of the {world} ranks "
                    "reads all of its samples. Give every loader a DistributedSampler; Lightning "
                    "does not inject one inside a Zip.",
                )
        notices.flush()

    @property
    def sampler(self) -> Any:
        """`zip.sampler.set_epoch(n)` reaches every loader's sampler. Lightning calls it."""
        return _Samplers(self._loaders)

    def _require_resumable(self) -> None:
        for name, loader in zip(self._names, self._loaders, strict=True):
            if not _is_ours(loader):
                raise StokerError(
                    f"loader {name!r} has an iterator of its own, so it cannot resume"
                )

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands. After an epoch's last step, that is the next epoch's start."""
        if not all(map(_is_ours, self._loaders)):
            return {"format": _FORMAT, "version": stored.VERSION, "names": None}
        progress = self._progress
        over = progress is None or progress.over
        if progress is not None and not over and not self._resumes:
            ended = [at_end(loader) for loader in self._loaders]
            done = [end or count > 0 for end, count in zip(ended, progress.restarts, strict=True)]
            over = any(ended) if self._mode == "shortest" else all(done)
        return {
            "format": _FORMAT,
            "version": stored.VERSION,
            "names": list(map(str, self._names)),
            "mode": self._mode,
            "progress": None if over or progress is None else dataclasses.asdict(progress),
            "loaders": [
                checkpoint.save(read_settings(x), ledger_of(x), over) for x in self._loaders
            ],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty one means a fresh start."""
        states: list[Any] = [{}] * len(self._loaders)
        if not isinstance(state, Mapping) or state:
            self._require_resumable()
            stored.check_format(state, _FORMAT, ("names", "mode", "progress", "loaders"))
            ours = list(map(str, self._names)), self._mode
            if (state["names"], state["mode"]) != ours:
                raise StokerError(
                    f"the state is from another Zip: it has loaders {state['names']} and mode "
                    f"{state['mode']!r}, and this one has {ours[0]} and {ours[1]!r}"
                )
            states = state["loaders"]
            for name, loader, one in zip(self._names, self._loaders, states, strict=True):
                try:
                    checkpoint.check(read_settings(loader), one)
                except StokerError as error:
                    raise StokerError(f"loader {name!r}: {error}") from None
        for loader, one in zip(self._loaders, states, strict=True):
            checkpoint.load(read_settings(loader), ledger_of(loader), one)
        saved = state.get("progress")
        self._progress = saved and Progress(saved["restarts"][:], saved["seeds"][:], saved["steps"])
        self._resumes = saved is not None

    def close(self) -> None:
        """Stop the workers and free shared memory. Batches stay valid, and the Zip usable."""
        self._iterator = None
        ledger_of(self).close()
        for loader in self._loaders:
            ledger_of(loader).close()

    def __enter__(self) -> "Zip":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Samplers:
    def __init__(self, loaders: list[StockLoader[Any]]) -> None:
        self._loaders = loaders

    def set_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            wrapped = (*samplers.layers(loader.batch_sampler), loader.sampler)
            for sampler in {id(one): one for one in wrapped}.values():
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(epoch)


def _is_ours(loader: StockLoader[Any]) -> bool:
    """Whether stoker's engine can stand in for the loader's `__iter__`."""
    plain = type(loader).__iter__ in (DataLoader.__iter__, StockLoader.__iter__)
    return plain and not uses_stock_engine(loader) and not _torch_private.has_own_iterator(loader)
