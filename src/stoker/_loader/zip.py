"""`Zip`: one batch from each of several loaders per step."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import DataLoader as StockLoader

from stoker._checkpoint import identity, replay, state_checks, state_format
from stoker._engine import checkpoint
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import index_sampler_of
from stoker._engine.zip_iterator import Progress, ZipIterator, settings_in_zip
from stoker._loader.data_loader import DataLoader, uses_stock_engine
from stoker._sampling import samplers
from stoker._sampling.source_batches import chosen_sampler
from stoker._util import torch_private
from stoker._util.errors import StokerError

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
            self._progress = Progress.fresh(len(self._loaders))
        self._resumes = False
        iterator = self._iterator or ZipIterator(
            dict(zip(self._names, self._loaders, strict=True)),
            list(map(_is_ours, self._loaders)),
            self._keyed,
            self._mode,
            loader_state_of(self),
        )
        iterator.begin(self._progress)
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
        return _Samplers(self._loaders)

    def _require_resumable(self) -> None:
        for name, loader in zip(self._names, self._loaders, strict=True):
            if not _is_ours(loader):
                raise StokerError(
                    f"loader {name!r} has an iterator of its own, so it cannot resume"
                )

    def state_dict(self) -> dict[str, Any]:
        """Where the loop stands. After an epoch's last step, that is the next epoch's start."""
        return self._stoker_state(False)

    def _stoker_state(self, end_epoch: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"format": _FORMAT, "version": state_format.VERSION}
        state["mode"] = self._mode
        if not all(map(_is_ours, self._loaders)):
            return state  # A checkpoint can still be written. Loading this says what is wrong.
        loader_states = list(map(loader_state_of, self._loaders))
        positions = [loader_state.position for loader_state in loader_states]
        progress = self._progress or Progress([], [], over=True)
        over, restarts = end_epoch or progress.over, progress.restarts[:]
        if not (over or progress.before):
            over = progress.is_complete(positions, self._mode == "cycle")
        # After a timeout or an interrupt, some loaders are one batch ahead of the loop.
        for number, (position, count) in () if over else progress.before.items():
            positions[number], restarts[number] = position, count
        if not (over or progress.steps):
            replay.forecast([one.order for one in positions if one and one.order])
        places = zip(settings_in_zip(self._loaders), loader_states, positions, strict=True)
        members = [checkpoint.save_at(*place, over) for place in places]
        counts = {"restarts": restarts, "seeds": progress.seeds[:], "steps": progress.steps}
        names = list(map(str, self._names))
        state |= {"names": names, "world": samplers.rank_and_world()[1], "loaders": tuple(members)}
        state["progress"] = None if over else state_format.as_pairs(counts)
        may_grow = all(identity.may_deal_again(index_sampler_of(one)) for one in self._loaders)
        return state_format.with_own_copy(state, may_grow)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` carry on from `state`. An empty one means a fresh start."""
        settings = settings_in_zip(self._loaders)
        members: list[Any] = [None] * len(settings)
        counts = None
        if not isinstance(state, Mapping) or state:
            state = state_format.own_copy(state)
            counts = self._read(state)
            for number, name in enumerate(self._names):
                try:
                    members[number] = checkpoint.read(settings[number], state["loaders"][number])
                except StokerError as error:
                    raise StokerError(f"loader {name!r}: {error}") from None
        if self._iterator is not None:  # Persistent workers have seeds of their own by now.
            self._iterator.close()
            self._iterator = None
        for loader, one, member in zip(self._loaders, settings, members, strict=True):
            checkpoint.adopt(one, loader_state_of(loader), member)
        self._progress = counts and Progress(counts["restarts"], counts["seeds"], counts["steps"])
        self._resumes = counts is not None

    def _read(self, state: Mapping[str, Any]) -> Any:
        """The progress in a state that is this Zip's."""
        self._require_resumable()
        own = state_format.read(state, _FORMAT, ("names", "mode", "progress", "loaders"))
        own["progress"] = state_format.from_pairs(own["progress"])
        state_checks.check_zip(own)
        names = list(map(str, self._names))
        if (own["names"], own["mode"], len(own["loaders"])) != (names, self._mode, len(names)):
            raise StokerError(
                f"the state is from another Zip: it has loaders {own['names']} and mode "
                f"{own['mode']!r}, and this one has {names} and {self._mode!r}"
            )
        return own["progress"]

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
    return plain and not uses_stock_engine(loader) and not torch_private.has_own_iterator(loader)
