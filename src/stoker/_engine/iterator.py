"""What `iter(loader)` returns."""

import dataclasses
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils.data import default_collate

from stoker._engine import persistence
from stoker._engine.backends import make_engine
from stoker._engine.engine import INTERRUPTED, Engine
from stoker._engine.epoch import END, Epoch
from stoker._engine.inline import InlinePool
from stoker._engine.loader_state import LoaderState
from stoker._engine.ranks.even import EvenRanks
from stoker._engine.ranks.guards import RankGuards
from stoker._engine.ranks.meeting import meet_ranks
from stoker._engine.settings import LoaderSettings
from stoker._guards.dataset_changes import ChangeWatch
from stoker._rng import generators, twisters
from stoker._sampling import samplers
from stoker._sampling.source_batches import chosen_sampler
from stoker._transport.device import Stager, stager_for
from stoker._util import events
from stoker._util.errors import StokerError
from stoker._util.interrupts import INTERRUPTS, raised_when_dropped
from stoker._util.torch_private import custom_collate_types, profiler_enabled
from stoker._worker.held_generators import holds_generators


class BatchIterator:
    """Owns its engine, unless it is lent a dispatcher of a `Zip`'s."""

    def __init__(
        self,
        settings: LoaderSettings,
        loader_state: LoaderState,
        stream_length: int | None = None,
        lent: tuple[Engine, int] | None = None,
    ) -> None:
        self.rolls_over = True
        self._loader_state = loader_state
        self._lent = lent
        self._engine: Engine | None = None
        self._inline: InlinePool | None = None
        self._stager: Stager | None = None
        self._epoch: Epoch | None = None
        self._workers: list[Any] = []  # Private to torch's iterator, but much code uses it.
        self._changes = ChangeWatch({})
        self._even: EvenRanks | None = None
        self._rank_guards: RankGuards | None = None
        self._closed = self._spent = False
        loader_state.iterators.add(self)
        self.restart(settings, stream_length)

    def restart(self, settings: LoaderSettings, stream_length: int | None = None) -> None:
        """Begin the next epoch, on the same workers if they are persistent."""
        started = time.perf_counter()
        self._returned = 0.0  # When `next()` last did.
        count = self._choose_workers(settings)
        if count > settings.spec.workers:
            spec = dataclasses.replace(settings.spec, workers=count)
            settings = dataclasses.replace(settings, spec=spec)
        self._loader_state.stats._begin_epoch()
        self._loader_state.stats.workers = count
        self._leave_ranks()
        self._leave_turn()
        self._has_met_ranks = False
        served, keeps_workers = None, False
        if self._epoch is not None and self._engine is not None:
            stays = settings.persistent and self._engine.is_usable()
            if stays and self._loader_state.resume.loaded is None:
                keeps_workers = not self.needs_new_workers(settings) or self._lent is not None
                served = self._epoch.position
                if keeps_workers:
                    settings = dataclasses.replace(settings, spec=self._epoch.spec)
                else:
                    served = persistence.for_new_workers(served, count)
        if not keeps_workers:
            self._release()
        self._settings, self._stream_length = settings, stream_length
        self._yielded = 0
        self._closed = self._spent = self._interrupted = False
        loaded = self._loader_state.resume.loaded
        try:
            epoch = Epoch(settings, self._loader_state, served)
            if keeps_workers:
                epoch.changes = self._changes.changes
            elif settings.persistent:
                self._changes = ChangeWatch(settings.spec.roots())
            self._start(epoch, has_workers=count > 0)
            if self._loader_state.waiting_since is None:  # Or `next()` counts this time.
                self._loader_state.stats._add_wait(*[time.perf_counter() - started] * 2)
            self._loader_state.notices.flush()
        except BaseException:
            self.close()
            if loaded is not None:  # Or the next try would start the epoch over, in silence.
                self._loader_state.resume.position, self._loader_state.resume.loaded = None, loaded
            raise

    def needs_new_workers(self, settings: LoaderSettings) -> bool:
        """Whether the dataset has changed in a way that cannot be carried to persistent workers."""
        return persistence.needs_new_workers(self._changes, settings.spec, self._loader_state)

    def _choose_workers(self, settings: LoaderSettings) -> int:
        """The count that was given, unless it is "auto" and no other could change the order."""
        loader_state, spec = self._loader_state, settings.spec
        if not settings.is_auto or self._lent or not _order_is_fixed(settings):
            loader_state.auto_workers.forget()
            return spec.workers
        may_use_none = _may_load_here(settings) and not loader_state.stats.restarts
        stats, choose = loader_state.stats, loader_state.auto_workers.choose
        return choose(spec.workers, stats.epoch, stats._worker_time, may_use_none)

    def _start(self, epoch: Epoch, has_workers: bool) -> None:
        settings, self._epoch = epoch.settings, epoch
        if self._stager is None:
            self._stager = stager_for(
                settings.pin_memory,
                settings.pin_memory_device,
                settings.options.device,
                has_workers,
            )
        if not has_workers:
            self._inline = InlinePool(epoch, self._stager)
            return
        self._engine, number = self._lent or (
            self._engine or make_engine([settings], self._loader_state),
            0,
        )
        self._dispatcher = self._engine.open_dispatcher(number, epoch, self._stager)
        self._workers = getattr(self._engine.pool, "handles", list)()

    @property
    def epoch(self) -> Epoch:
        assert self._epoch is not None
        return self._epoch

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self, observed: bool = False) -> Any:
        if events.observers and not observed:  # A second method would cost every batch a call.
            return events.around_next(lambda iterator: iterator.__next__(observed=True), self)
        if self._spent:
            raise StopIteration
        if self._interrupted:
            self._recover()
        self._begin_request()
        loader_state = self._loader_state
        try:
            try:
                loader_state.waiting_since = time.perf_counter()
                if profiler_enabled():
                    with torch.autograd.profiler.record_function(
                        "enumerate(DataLoader)#stoker.__next__"
                    ):
                        batch = self._read()
                else:
                    batch = self._read()
            finally:
                since, loader_state.waiting_since = loader_state.waiting_since, None
                now = time.perf_counter()
                stats, since = loader_state.stats, since or now
                stats.wait_seconds += now - since
                stats.elapsed_seconds += now - (self._returned or since)
                self._returned = now
            if batch is END:
                raise StopIteration
            self._yielded += 1
            if self._stream_length is not None and self._yielded > self._stream_length:
                self._warn_of_length()
            self._request[0].before = None
            return batch
        except Exception:
            self._request[0].before = None
            raise
        except BaseException:
            self._request[0].before = self._request[1]
            self._interrupted = True
            raise

    def _begin_request(self) -> None:
        """Until the batch is returned, a state does not count it."""
        position = self._epoch.position  # type: ignore[union-attr]
        self._request = position, position.mark()
        position.before = self._request[1]

    def _recover(self) -> None:
        """After Ctrl-C inside `next()`, go on only if no batch can be lost."""
        position = self.epoch.position
        is_whole = position.delivered == position.received()
        if not is_whole or (self._inline is not None and not self._inline.recover()):
            raise StokerError(INTERRUPTED)
        self._interrupted = False

    def _read(self) -> Any:
        if self._closed:
            raise StokerError("the loader was closed; iterate over it again")
        epoch = self.epoch
        epoch.before_request()
        # Ranks meet at the first request, since a framework may call `iter()` only as a test.
        if not (self._has_met_ranks or epoch.turn.interrupts()):  # It may be this rank's alone.
            self._has_met_ranks = True
            self._even, self._rank_guards = meet_ranks(epoch)
        if self._even is not None:
            batch = self._even.next(self._own_batch, self._sure_batches, self._further_pass)
        else:
            batch = self._inline.next() if self._inline is not None else self._own_batch()
        if batch is not END:
            if self._rank_guards is not None:
                self._rank_guards.after_batch(batch)
            return batch
        if self._rank_guards is not None:
            self._rank_guards.end()
        is_plain = self._even is epoch.skipping is None and not epoch.position.is_restored
        if epoch.order is None and is_plain and self._settings.made_at:
            self._loader_state.guards.stream_length(epoch.spec, epoch.position.delivered)
        self._leave_ranks()
        epoch.finish()
        if epoch.may_be_over and self.rolls_over:
            self.restart(self._settings, self._stream_length)
            self._begin_request()
            return self._read()
        self._spent = True
        if not self._settings.persistent:
            self._release()
        self._loader_state.notices.flush()
        return END

    def _own_batch(self) -> Any:
        if self._inline is not None:
            return self._inline.next()
        assert self._engine is not None
        return self._engine.next(self._dispatcher)

    def _leave_ranks(self) -> None:
        for part in (self._even, self._rank_guards):
            if part is not None:
                part.close()
        self._even = self._rank_guards = None

    def _leave_turn(self) -> None:
        if self._epoch is not None:
            self._epoch.turn.leave()

    def _sure_batches(self) -> int:
        """How many batches are certain to follow those taken."""
        order, delivered = self.epoch.order, self.epoch.position.delivered
        if order is None:
            return 0 if self._engine is None else self._engine.loaded_ahead(self._dispatcher)
        if self._inline is not None:
            order.peek()
        return order.pulled - delivered

    def _further_pass(self) -> "BatchIterator":
        """A pass for `even_ranks="repeat"`, which moves no generator of the script's."""
        if self._inline is not None:
            self._inline.close()  # This fixes its place, before the stream is read again.
            self._inline = None
        settings = dataclasses.replace(self._settings, made_at=None, persistent=False)
        own = samplers.own_generators(settings.index_sampler) | {"": settings.generator}
        with generators.preserved({**generators.GLOBALS, **{k: g for k, g in own.items() if g}}):
            iterator = BatchIterator(settings, self._loader_state.scratch())
            if iterator.epoch.order is not None:
                iterator.epoch.order.peek()
        return iterator

    def _warn_of_length(self) -> None:
        text = (
            f"Length of IterableDataset {self._settings.spec.dataset} was reported to be "
            f"{self._stream_length} (when accessing len(dataloader)), but {self._yielded} samples "
            "have been fetched."
        )
        if self._settings.spec.workers:
            text += (  # torch's own tests look for the first words.
                " For multiprocessing data-loading, this usually means that each worker's copy "
                "of the dataset yields more than its own share."
            )
        warnings.warn(text, stacklevel=3)

    def __len__(self) -> int:
        if self._settings.index_sampler is None:
            raise TypeError("an iterator over an IterableDataset has no length")
        return len(self._settings.index_sampler)

    def _release(self) -> None:
        self._leave_ranks()
        engine, inline, stager = self._engine, self._inline, self._stager
        self._engine = self._inline = self._stager = None
        if stager is not None:
            stager.close()
        if inline is not None:
            inline.close()
        if engine is not None and self._lent is None:
            engine.close()
        self._leave_turn()

    def close(self) -> None:
        self._closed = True
        self._release()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> Any:
        # By then the workers are closed, and the modules that a sampler uses may be gone.
        if not is_finalizing():
            try:
                self._release()
            except INTERRUPTS as error:
                return raised_when_dropped(error)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a DataLoader's iterator cannot be pickled")

    _shutdown_workers = close  # Private to torch's iterator, but much code calls it.


def _order_is_fixed(settings: LoaderSettings) -> bool:
    """Whether the sampler gives the same order however far ahead of the loop it is read."""
    if settings.persistent or events.observers or not settings.treats_processes_alike():
        return False
    has_generator = settings.generator or samplers.own_generators(settings.index_sampler)
    return samplers.is_torchs_own(chosen_sampler(settings.index_sampler)) and not has_generator


def _may_load_here(settings: LoaderSettings) -> bool:
    """Whether the training process would make the same batches as a worker, and stay the same."""
    spec = settings.spec
    # These three need a worker to recycle, to wait for or to survive.
    is_guarded = settings.memory != "auto" or settings.timeout or spec.skips_errors
    # Any other collate may hand the loop a part of the dataset itself.
    is_copied = spec.collate_fn is default_collate and not custom_collate_types()
    if is_guarded or not (is_copied and spec.is_stateless and twisters.can_set_aside()):
        return False
    return not holds_generators(spec)
