"""Which epoch a pass belongs to, so that all ranks take their shares from one order.

A pass uses up its epoch only if all ranks made it. One in which the loop ran a collective was not
made alone. After any other, the ranks move on only if they all meet at the start of the next.
"""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from stoker._checkpoint.position import Position
from stoker._checkpoint.rank_store import RankStore, has_other_ranks, rank_store
from stoker._engine.loader_state import LoaderState
from stoker._engine.settings import LoaderSettings
from stoker._engine.turns.ballot import Ballots, ballots_of
from stoker._engine.turns.epoch_check import EpochCheck
from stoker._engine.turns.shares import name_of, splitters
from stoker._inspect.model_parallel import splits_a_model
from stoker._sampling import samplers
from stoker._sampling.mix import Mix
from stoker._sampling.reader import given_ranks_of, ranks_of
from stoker._sampling.wrapped_mix import wrapped_mixes
from stoker._util.errors import StokerError
from stoker._util.protocols import HasMark, offers
from stoker._util.torch_private import collectives_so_far


@dataclass
class _PassNotes:
    """What one pass has done so far."""

    epoch: int = 0
    clock: int | None = None  # The count of collectives at its start.
    passes: tuple[int, int] = (0, 0)  # Since the last collective: whole ones, then others.
    is_owed: bool = False  # An earlier pass of this rank has read from its epoch.
    is_sure: bool = False  # It carries on an epoch that all ranks are in.
    requests: int = 0
    position: "weakref.ref[Position] | None" = None
    is_finished: bool = False
    is_joint: bool = False  # The loop ran a collective between two requests.
    is_aside: bool = False  # Another pass has taken its place, though it may go on.

    def is_used(self) -> bool:
        """A look at the first batch does not use up an epoch."""
        return self.is_finished or self.requests > (0 if self.is_sure else 1)

    def passes_after(self, clock: int | None) -> tuple[int, int]:
        whole, others = self.passes
        if clock != self.clock:
            return 0, 0
        return (whole + 1, 0) if self.is_finished else (whole, others + (self.requests > 0))


class _History:
    """The passes over one loader, or over all loaders that share a `DistributedSampler`."""

    def __init__(self) -> None:
        self.last = _PassNotes()
        self.loader = ""
        self.check = EpochCheck()
        self.splits_model: bool | None = None
        self.facts: Any = None  # By which other ranks know the order.

    def model_is_split(self) -> bool:
        if self.splits_model is None:
            self.splits_model = splits_a_model()
        return self.splits_model


_histories: "weakref.WeakKeyDictionary[Any, _History]" = weakref.WeakKeyDictionary()


class Turn:
    """One pass's place among the epochs. It is made before the pass draws its order."""

    def __init__(self, settings: LoaderSettings, loader_state: LoaderState) -> None:
        self.epoch: int | None = None  # None where the loader's own count of passes serves.
        self.moves_sampler = False
        self.is_alone = False  # Another rank was seen to wait in a collective meanwhile.
        self._pass, self._history = _PassNotes(), _History()
        self._clock: int | None = None  # At the first request.
        self._store: RankStore | None = None
        self._ballots: Ballots | None = None
        self._is_shared = self._is_mix = False
        self._splitters: list[Any] = []
        if has_other_ranks():
            self._pass.clock = collectives_so_far()
        if settings.made_at is not None:
            self._begin(settings, loader_state)

    def was_a_look(self) -> bool:
        """Whether it was made alone, or left early with no collective in the loop."""
        this = self._pass
        return self.is_alone or not (this.is_finished or this.is_joint or this.clock is None)

    def has_stepped(self) -> bool:
        """Whether the loop has begun a collective since its first request."""
        return self._clock is not None and collectives_so_far() != self._clock

    def _begin(self, settings: LoaderSettings, loader_state: LoaderState) -> None:
        resume, this = loader_state.resume, self._pass
        sampler = samplers.reshuffler(settings.index_sampler)
        trains = sampler is not None and torch.is_grad_enabled()
        history = _histories.setdefault(sampler if trains else loader_state, self._history)
        self._history, dataset = history, settings.spec.dataset
        self._is_mix = isinstance(dataset, Mix) or bool(wrapped_mixes(dataset))
        is_untold = sampler is not None and settings.spec.repairs and samplers.is_untold(sampler)
        if has_other_ranks():
            self._join(settings)
            is_untold &= this.clock is not None  # Or a pass made alone could not be told apart.
        self.moves_sampler = is_untold and trains and not settings.is_restart
        self._catch_up(loader_state, sampler)
        counts = self.moves_sampler or (self._is_shared and self._counts(resume.position))
        if resume.loaded is not None:
            self._resume(resume.loaded, counts, sampler if is_untold else None)
        elif counts:
            is_whole = ranks_of(settings.index_sampler)[1] == 1
            self.epoch = this.epoch = self._next_epoch(history.last, is_whole)
            if self.moves_sampler:
                samplers.move_to(sampler, this.epoch)
        if trains and settings.is_restart:  # The sampler stays, as under `set_epoch` on the Zip.
            this.is_sure = history.last.is_joint or history.last.is_sure
            if is_untold and not self._is_mix:
                self.epoch = this.epoch = sampler.epoch
        history.last.is_aside = not history.last.is_joint
        history.last = this

    def _catch_up(self, loader_state: LoaderState, sampler: Any) -> None:
        """Take in what has happened to the loader since the last pass."""
        resume, history = loader_state.resume, self._history
        if resume.position is None and resume.loaded is None:
            if history.loader == loader_state.name or not self.moves_sampler:
                history.last = _PassNotes()  # A new loader goes on only from a moved sampler.
        elif not self._is_shared and (last := history.last.position and history.last.position()):
            history.last.is_finished |= last.finished  # A state has seen its end.
        if self.moves_sampler and not history.loader:  # It may be a copy of one that has moved.
            history.last.epoch = sampler.epoch
        history.loader = loader_state.name

    def _join(self, settings: LoaderSettings) -> None:
        """Find out whether this rank takes its share from an order that others use too."""
        dataset, index_sampler = settings.spec.dataset, settings.index_sampler
        history = self._history
        found = self._splitters = splitters(dataset, index_sampler)
        unsure = [one for one in found if given_ranks_of(one) is None]
        if unsure and history.model_is_split():
            raise StokerError(
                f"the model is split over the ranks, so this {name_of(unsure[0])} cannot know "
                "which of them need the same batches. Give it the data-parallel rank= and "
                'num_replicas=, such as mesh["dp"].get_local_rank() and mesh["dp"].size()'
            )
        sharding, dealer = samplers.sharder(index_sampler), samplers.batch_dealer(index_sampler)
        if self._pass.clock is None or (not found and sharding is dealer is None):
            return
        if ranks_of(index_sampler, *found[:1])[1] == 1 and not history.model_is_split():
            return
        self._is_shared, self._store = True, rank_store()
        if history.facts is None:
            marks = [one._stoker_mark() for one in found if offers(one, HasMark)]
            history.facts = type(dataset).__name__, getattr(sharding, "total_size", 0), *marks
        if self._store is not None:
            self._ballots = ballots_of(self._store, history.facts)
            self.look()
            if unsure and not torch.is_grad_enabled():
                self._refuse_to_validate_alone(self._ballots, unsure[0])

    def _refuse_to_validate_alone(self, ballots: Ballots, splitter: Any) -> None:
        if ballots.validated_at not in (None, self._pass.clock) and not ballots.has_company():
            raise StokerError(
                f"this rank alone validates on a {name_of(splitter)} that is split among all "
                "ranks, so it sees only its own share. Give it rank=0 and num_replicas=1, or "
                "validate on every rank"
            )

    def _counts(self, previous: Position | None) -> bool:
        """Whether the order follows from the count of passes, and not from `set_epoch`."""
        if previous is None and self._is_mix:
            return True
        if previous is not None and previous.order is not None and previous.order.moves_on:
            return not previous.owner_epoch()
        return any(not getattr(one, "_epoch_is_set", True) for one in self._splitters)

    def _next_epoch(self, last: _PassNotes, is_whole: bool) -> int:
        this = self._pass
        if not self._is_shared:  # Ranks that cannot be reached may not have looked at it.
            return last.epoch + (last.is_used() if is_whole else last.is_finished)
        if last.is_joint or (last.is_sure and last.is_used()):
            self._history.check.shift += last.is_finished and not last.is_joint
            return last.epoch + 1
        this.passes = last.passes_after(this.clock)
        if not (last.is_used() or last.is_owed):
            return last.epoch
        this.is_owed = self._meet(("used", last.epoch), last.epoch) != {("used", last.epoch)}
        return last.epoch + (not this.is_owed)

    def _meet(self, offer: Any, epoch: int) -> set[Any]:
        if self._ballots is not None:
            with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
                return set(self._ballots.meet(offer, epoch, self._pass.passes, self._pass.clock))
        return set()

    def _resume(self, state: dict[str, Any], counts: bool, untold: Any) -> None:
        """The state that a rank took after a pass of its own is an epoch ahead of the others'."""
        this, epoch = self._pass, state["epoch"]
        this.is_sure = state["midway"] and state["delivered"] > 1
        if counts and not state["midway"]:
            if self._meet(("loaded", epoch), -1) == {("loaded", epoch), ("loaded", epoch - 1)}:
                state["epoch"] -= 1
                state["sampler_epoch"] = state["sampler_epoch"] and state["sampler_epoch"] - 1
            if self.moves_sampler:
                state["sampler_epoch"] = state["sampler_epoch"] or state["epoch"]
        if untold is not None:  # Left to `set_epoch`, it would pass for the script's choice.
            samplers.move_to(untold, state["sampler_epoch"] or 0)
        this.epoch = state["sampler_epoch"] or state["epoch"]
        self.epoch = this.epoch if counts else None
        if state["order"] is None:
            self._history.check.start_again(this.epoch)

    def request(self, position: Position) -> None:
        """The loop asks for a batch."""
        this, history = self._pass, self._history
        this.requests += 1
        if history.last is not this and not this.is_aside:
            history.last.is_aside, history.last = True, this
        if this.requests == 1:  # Lightning calls `set_epoch` after `iter()`.
            this.epoch = position.owner_epoch() or position.epoch
            this.position = weakref.ref(position)
        if this.clock is None or (this.is_joint and not history.check.is_due):
            return
        clock = collectives_so_far()
        if this.requests == 1:
            self._clock = clock
        history.check.conclude(clock)
        if clock != self._clock and not this.is_joint:
            this.is_joint = True
            if self._store is not None and not this.is_aside:
                self._compare(self._store, position, clock)

    def _compare(self, store: RankStore, position: Position, clock: int | None) -> None:
        order, check = position.order, self._history.check
        shuffled = (getattr(s, "shuffle_buffer", getattr(s, "shuffle", 1)) for s in self._splitters)
        matters = self.moves_sampler or any(shuffled) or bool(order and order.moves_on)
        epoch: int | None = self._pass.epoch
        if not (self.moves_sampler or self._counts(position)):
            epoch = order.sampler_epoch if order else position.owner_epoch()
            if order is None and not check.is_in_step:
                epoch = None
        elif order is None:
            epoch = self._pass.epoch - check.shift
        check.post(store, self._history.facts, epoch, matters, clock)

    def finish(self) -> None:
        self._pass.is_finished = True
        if not self._pass.is_joint:
            self._history.check.is_in_step = False
            if self._ballots is not None and not torch.is_grad_enabled():
                self._ballots.validated_at = self._pass.clock

    def look(self, is_open: bool = True) -> None:
        """Tell ranks that wait for this one what it does. The loop may be in a collective."""
        if self._ballots is None:
            return
        this = self._pass
        with contextlib.suppress(RuntimeError):
            if is_open and self.has_stepped():
                self._ballots.show(steps_in=this.epoch)
            else:
                self._ballots.show(this.requests * is_open)
