"""Stepping through several loaders at once, on one engine."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader as StockLoader

from stoker._checkpoint.position import Position
from stoker._checkpoint.zip_state import ZipPosition
from stoker._engine.backends import make_engine
from stoker._engine.engine import Engine
from stoker._engine.epoch import END
from stoker._engine.iterator import BatchIterator
from stoker._engine.loader_state import LoaderState, loader_state_of
from stoker._engine.settings import LoaderSettings, read_settings
from stoker._rng import generators
from stoker._rng.seeds import mix
from stoker._util import events
from stoker._util.errors import StokerError


def settings_in_zip(loaders: list[StockLoader[Any]]) -> list[LoaderSettings]:
    """Each loader's settings. Their shared workers persist only if all of them ask for that."""
    members = [read_settings(loader) for loader in loaders]
    if all(one.persistent for one in members if one.spec.workers):
        return members
    return [dataclasses.replace(one, persistent=False) for one in members]


class ZipIterator:
    """What `iter()` of a Zip returns."""

    def __init__(
        self,
        loaders: dict[Any, StockLoader[Any]],
        ours: list[bool],
        keyed: bool,
        mode: str,
        loader_state: LoaderState,
    ) -> None:
        """`ours` says of each loader whether stoker's engine can stand in for its `__iter__`."""
        self._names, self._loaders, self._ours = list(loaders), list(loaders.values()), ours
        self._keyed, self._cycles = keyed, mode == "cycle"
        self._loader_state = loader_state
        self._loader_state.iterators.add(self)
        self._engine: Engine | None = None
        self._members: list[Any] = [None] * len(self._loaders)
        self._dispatchers: dict[int, int] = {}
        self._settings: list[LoaderSettings] = []
        self._step: dict[int, Any] = {}
        self._closed = self.persistent = False

    def begin(self, progress: ZipPosition) -> None:
        self._progress, self._closed = progress, False
        self._may_be_over = progress.steps > 0
        self._step.clear()
        try:
            self._prepare_pool()
            for number in range(len(self._loaders)):
                self._open(number)
                if (position := self._position(number)) is not None and not progress.steps:
                    progress.seeds[number] = mix(position.base_seed, position.round)
        except BaseException:
            self.close()
            raise

    def _prepare_pool(self) -> None:
        self._settings = settings_in_zip(self._loaders)
        self.persistent = any(one.persistent for one in self._settings)
        stays = self.persistent and self._engine is not None and self._engine.is_usable()
        members = [(self._members[number], self._settings[number]) for number in self._dispatchers]
        if stays and not any(member.needs_new_workers(settings) for member, settings in members):
            return
        # A stream, or a loader that draws as torch does, has a process's generators to itself.
        pooled = {
            number: settings
            for number, settings in enumerate(self._settings)
            if self._ours[number] and settings.spec.workers
            if not (settings.spec.is_stream or settings.spec.draws_as_torch)
        }
        backend = next((settings.options.backend for settings in pooled.values()), None)
        pooled = {number: one for number, one in pooled.items() if one.options.backend == backend}
        if pooled or not self.persistent:
            self._release()
        self._dispatchers = {number: dispatcher for dispatcher, number in enumerate(pooled)}
        self._engine = make_engine(list(pooled.values()), self._loader_state) if pooled else None
        self._loader_state.notices.flush()

    def _position(self, number: int) -> Position | None:
        member = self._members[number]
        return member.epoch.position if self._ours[number] and member is not None else None

    def _open(self, number: int) -> Any:
        if not self._ours[number]:
            self._members[number] = iter(self._loaders[number])
            return self._members[number]
        return events.around_iter(
            lambda loader: self._open_ours(number, loader), self._loaders[number]
        )

    def _open_ours(self, number: int, loader: StockLoader[Any]) -> Any:
        settings = self._settings[number]
        if (member := self._members[number]) is not None:
            member.restart(settings)
        else:
            dispatcher = self._dispatchers.get(number)
            lent = (
                None if dispatcher is None or self._engine is None else (self._engine, dispatcher)
            )
            member = BatchIterator(settings, loader_state_of(loader), None, lent)
            member.rolls_over, self._members[number] = False, member
        return member

    def _restart(self, number: int) -> None:
        """Begin a short loader again, in an order that follows from its first, as on a resume."""
        progress = self._progress
        progress.restarts[number] += 1
        self._settings[number] = dataclasses.replace(self._settings[number], is_restart=True)
        if not self._ours[number]:
            self._open(number)
            return
        with generators.preserved(generators.TORCH_GLOBAL):
            seed = mix(progress.seeds[number], progress.restarts[number])
            torch.default_generator.manual_seed(seed)
            epoch = self._open(number).epoch
            if epoch.order is not None:
                epoch.order.peek()

    def __iter__(self) -> "ZipIterator":
        return self

    def __next__(self) -> Any:
        progress = self._progress
        if progress.over:
            raise StopIteration
        if self._closed:
            raise StokerError("the Zip was closed; iterate over it again")
        if not self._fill_step():
            self._finish()
            if not self._may_be_over:
                raise StopIteration
            # It was resumed from a state taken after the last step.
            vars(progress).update(vars(ZipPosition.fresh(len(self._loaders))))
            self.begin(progress)
            return next(self)
        items = [self._step[number] for number in range(len(self._loaders))]
        failed = next((item for item in items if isinstance(item, _FailedBatch)), None)
        step = dict(zip(self._names, items, strict=True)) if self._keyed else items
        # Nothing is called from here on, so Ctrl-C cannot come between counting and returning.
        self._step, self._may_be_over = {}, False
        progress.steps, progress.before = progress.steps + 1, {}
        if failed is not None:
            raise failed.errors.pop()
        return step

    def _finish(self) -> None:
        self._progress.over = True
        self._progress.before.clear()
        self._step.clear()
        for number, member in enumerate(self._members):
            if self._ours[number]:
                member.epoch.may_be_over = self._may_be_over
                member.epoch.finish()
                loader_state_of(self._loaders[number]).notices.flush()
        if not self.persistent:
            self._release()

    def _fill_step(self) -> bool:
        """False at the epoch's end. After a timeout, the batches taken so far are kept."""
        numbers, progress = range(len(self._loaders)), self._progress
        if not self._step and progress.is_complete([*map(self._position, numbers)], self._cycles):
            return False
        for number in numbers:
            if not progress.restarts[number] and self._take(number) is END and not self._cycles:
                return False
        if all(item is END for item in self._step.values()):
            return False  # Every loader has now been read to its end once.
        for number in numbers:
            if self._take(number) is END:
                del self._step[number]
                self._restart(number)
                if self._take(number) is END:
                    name = self._names[number]
                    raise StokerError(f"loader {name!r} is empty, so it cannot be cycled")
        return True

    def _take(self, number: int) -> Any:
        if number in self._step:
            return self._step[number]
        progress, position = self._progress, self._position(number)
        delivered = position and position.delivered
        if position is not None and number not in progress.before:
            progress.before[number] = position.frozen(), progress.restarts[number]
        try:
            self._step[number] = next(self._members[number], END)
        except Exception as error:
            if position is None or position.delivered == delivered:
                raise
            # Its batch is used up, so the others' are too, and the loaders stay in step.
            self._step[number] = _FailedBatch([error])
        return self._step[number]

    def _release(self) -> None:
        members, self._members = self._members, [None] * len(self._loaders)
        for member in members:
            if isinstance(member, BatchIterator):
                member.close()
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def close(self) -> None:
        self._closed = True
        self._release()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a Zip's iterator cannot be pickled")


@dataclasses.dataclass
class _FailedBatch:
    """A stand-in for a batch that raised."""

    errors: list[Exception]  # Popped to be raised, so that no frame keeps the exception alive.
