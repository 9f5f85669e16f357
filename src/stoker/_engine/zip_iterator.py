"""Stepping through several loaders at once, on one engine."""

import dataclasses
from typing import Any, NoReturn

from torch.utils.data import DataLoader as StockLoader

from stoker._engine import events
from stoker._engine.backends import make_engine
from stoker._engine.engine import Engine
from stoker._engine.epoch import END
from stoker._engine.iterator import BatchIterator
from stoker._engine.ledger import Ledger, ledger_of
from stoker._engine.settings import Settings, read_settings
from stoker._errors import StokerError
from stoker._order import generators
from stoker._order.seeds import mix


@dataclasses.dataclass
class Progress:
    """One epoch of a Zip; the lists have an entry per loader."""

    restarts: list[int]
    seeds: list[int]  # The base seed of its first pass, from which its restarts are seeded.
    steps: int = 0
    over: bool = False


def at_end(loader: StockLoader[Any]) -> bool:
    ledger = ledger_of(loader)
    if ledger.loaded_state is not None:
        return not ledger.loaded_state["midway"]
    return ledger.position is not None and ledger.position.is_over()


class ZipIterator:
    def __init__(
        self,
        loaders: dict[Any, StockLoader[Any]],
        ours: list[bool],
        keyed: bool,
        mode: str,
        ledger: Ledger,
    ) -> None:
        """`ours` says of each loader whether stoker's engine can stand in for its `__iter__`."""
        self._names, self._loaders, self._ours = list(loaders), list(loaders.values()), ours
        self._keyed, self._cycles = keyed, mode == "cycle"
        self._ledger = ledger
        self._ledger.iterators.add(self)
        self._engine: Engine | None = None
        self._members: list[Any] = [None] * len(self._loaders)
        self._lanes: dict[int, int] = {}
        self._settings: list[Settings] = []
        self._step: dict[int, Any] = {}
        self._closed = self.persistent = False

    def begin(self, progress: Progress) -> None:
        self._progress, self._closed = progress, False
        self._may_be_over = progress.steps > 0
        self._step.clear()
        self._settings = [read_settings(loader) for loader in self._loaders]
        # A stream needs a fresh copy for each pass, and so workers of its own.
        pooled = {
            number: settings
            for number, settings in enumerate(self._settings)
            if self._ours[number] and settings.job.workers and not settings.job.is_stream
        }
        backend = next((settings.backend for settings in pooled.values()), None)
        pooled = {number: one for number, one in pooled.items() if one.backend == backend}
        self.persistent = bool(pooled) and all(one.persistent for one in pooled.values())
        if not (self.persistent and self._engine is not None and self._engine.is_usable()):
            self._release()
            self._lanes = {number: lane for lane, number in enumerate(pooled)}
            self._engine = make_engine(list(pooled.values()), self._ledger) if pooled else None
            self._ledger.notices.flush()
        for number, loader in enumerate(self._loaders):
            if progress.steps and at_end(loader):
                self._members[number] = None  # It restarts when its next batch is wanted.
                continue
            member = self._open(number)
            if isinstance(member, BatchIterator) and not progress.steps:
                progress.seeds[number] = member.epoch.position.base_seed

    def _open(self, number: int) -> Any:
        loader, member, settings = (
            self._loaders[number],
            self._members[number],
            self._settings[number],
        )
        if not self._ours[number]:
            self._members[number] = iter(loader)
            return self._members[number]
        events.emit("iter_begin", loader=loader)
        try:
            if member is not None:
                member.restart(settings)
            else:
                lane = self._lanes.get(number)
                lent = None if lane is None or self._engine is None else (self._engine, lane)
                member = self._members[number] = BatchIterator(
                    settings, ledger_of(loader), None, lent
                )
                member.rolls_over = False
        finally:
            events.emit("iter_end", loader=loader)
        return member

    def _restart(self, number: int) -> Any:
        """The new order follows from the first one, so a resumed run restarts in the same way."""
        progress = self._progress
        progress.restarts[number] += 1
        if not self._ours[number]:
            return next(self._open(number), END)
        with generators.globals_preserved():
            generators.GLOBAL.manual_seed(mix(progress.seeds[number], progress.restarts[number]))
            member = self._open(number)
            member.epoch.is_repeat()
            if member.epoch.order is not None:
                member.epoch.order.peek()
        return next(member, END)

    def __iter__(self) -> "ZipIterator":
        return self

    def __next__(self) -> Any:
        progress = self._progress
        if self._closed and not progress.over:
            raise StokerError("the Zip was closed; iterate over it again")
        if progress.over or not self._fill_step():
            if self._may_be_over:  # Resumed from a state taken after the last step.
                count = len(self._loaders)
                vars(progress).update(vars(Progress([0] * count, [0] * count)))
                self._release()
                self.begin(progress)
                return next(self)
            progress.over = True
            self._step.clear()
            for member in self._members:
                if isinstance(member, BatchIterator):
                    member.epoch.finish()
            if not self.persistent:
                self._release()
            raise StopIteration
        progress.steps += 1
        self._may_be_over = False
        step = [self._step.pop(number) for number in range(len(self._loaders))]
        for item in step:
            if isinstance(item, _Failed):
                raise item.errors.pop()
        return dict(zip(self._names, step, strict=True)) if self._keyed else step

    def _fill_step(self) -> bool:
        """False at the epoch's end. After a timeout, the batches taken so far are kept."""
        numbers, restarts = range(len(self._loaders)), self._progress.restarts
        for number in numbers:
            if not restarts[number] and self._take(number) is END and not self._cycles:
                return False
        if all(item is END for item in self._step.values()):
            return False  # Every loader has now been read to its end once.
        for number in numbers:
            if self._take(number) is END and self._take(number, restart=True) is END:
                raise StokerError(
                    f"loader {self._names[number]!r} is empty, so it cannot be cycled"
                )
        return True

    def _take(self, number: int, restart: bool = False) -> Any:
        if restart or number not in self._step:
            self._step.pop(number, None)
            member = self._members[number]
            ledger = ledger_of(self._loaders[number])
            before = ledger.position, ledger.position and ledger.position.delivered
            try:
                if restart:
                    self._step[number] = self._restart(number)
                else:
                    self._step[number] = END if member is None else next(member, END)
            except Exception as error:
                position = ledger.position
                if not (position and position.delivered) or before == (
                    position,
                    position.delivered,
                ):
                    raise
                # Its batch is used up, so the others' are too, and the loaders stay in step.
                self._step[number] = _Failed([error])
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
class _Failed:
    errors: list[Exception]  # Popped to be raised, so that no frame keeps the exception alive.
