"""Which epoch a pass belongs to, so that all ranks take their shares from one order.

A pass uses up its epoch only if all ranks made it. One in which the loop ran a collective was not
made alone. After any other, the ranks move on only if they all meet at the start of the next.
"""

import contextlib
import dataclasses
import os
import weakref
from typing import Any

import torch

from stoker._checkpoint.handover import Handover, handovers
from stoker._checkpoint.position import Position
from stoker._checkpoint.rank_store import RankStore, has_other_ranks, rank_store
from stoker._engine.loader_state import LoaderState
from stoker._engine.settings import LoaderSettings
from stoker._engine.turns.ballot import Ballots, ballots_of
from stoker._engine.turns.history import LONGEST_LOOK, History, Pass
from stoker._engine.turns.shares import mover, name_of, splitters
from stoker._sampling import samplers
from stoker._sampling.mix import Mix
from stoker._sampling.reader import given_ranks_of, ranks_of
from stoker._sampling.wrapped_mix import wrapped_mixes
from stoker._util.errors import StokerError
from stoker._util.protocols import HasMark, offers
from stoker._util.torch_private import collectives_so_far

_histories: "weakref.WeakKeyDictionary[Any, History]" = weakref.WeakKeyDictionary()


class Turn:
    """One pass's place among the epochs. It is made before the pass draws its order."""

    def __init__(self, settings: LoaderSettings, loader_state: LoaderState) -> None:
        self.epoch: int | None = None  # None where the loader's own count of passes serves.
        self.moves_sampler = False
        self.is_alone = False  # Another rank was seen to wait in a collective meanwhile.
        self._pass, self._history = Pass(trains=torch.is_grad_enabled(), is_open=True), History()
        self._clock: int | None = None  # At the first request.
        self._outer, self._outer_requests = Pass(), 0  # The pass that it may interrupt.
        self._resumes = loader_state.resume
        self.is_fresh = self._resumes.loaded is None  # It resumes no state.
        self._before = self._resumes.position  # Until this pass is over, or proves to be no look.
        self._mover: Any = None  # The object whose order moves on from loader to loader.
        self._pid = os.getpid()
        self._is_dealt = not settings.splits_ranks
        self._store: RankStore | None = None
        self._ballots: Ballots | None = None
        self._is_shared = self._is_mix = False
        self._splitters: list[Any] = []
        self._unsure: Any = None  # One of them that was not told its ranks.
        if has_other_ranks():
            self._pass.clock = collectives_so_far()
        if settings.made_at is not None:
            self._begin(settings, loader_state)

    def was_a_look(self) -> bool:
        """Whether it was made alone, or left early with no collective in the loop."""
        this = self._pass
        return self.is_alone or not (this.is_finished or this.is_joint or this.clock is None)

    def is_open(self) -> bool:
        return self._pass.is_open

    def interrupts(self) -> bool:
        """Whether it began inside a pass of all ranks, and has not been seen to replace that."""
        outer = self._outer
        replaces = self._pass.is_joint and outer.requests == self._outer_requests
        is_begun = outer.is_joint or (outer.is_sure and outer.requests > 0)
        return outer.is_open and is_begun and not replaces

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
        if this.trains and sampler is None:
            self._mover = mover(dataset, settings.index_sampler)
        self._catch_up(settings, loader_state, sampler)
        self._confirm(history.last, waits=True)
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
        training = history if sampler is None else _histories.get(sampler, history)
        self._outer = (training if training.loader == loader_state.name else history).running()
        self._outer_requests = self._outer.requests
        history.begin(this)

    def _catch_up(self, settings: LoaderSettings, loader_state: LoaderState, sampler: Any) -> None:
        """Take in what has happened to the loader since the last pass."""
        resume, history = loader_state.resume, self._history
        if resume.position is None and resume.loaded is None:
            if history.loader == loader_state.name or not self.moves_sampler:
                history.last = Pass()  # A new loader goes on only from a moved sampler.
            is_new = not history.loader and self._mover is not None
            if is_new and (left := settings.checkpointer(loader_state).left_with(self._mover)):
                resume.followed, history.last = left.position(), dataclasses.replace(left.notes)
                history.last.is_open = False
        elif not self._is_shared and (last := history.last.position and history.last.position()):
            history.last.is_finished |= last.finished  # A state has seen its end.
        if self.moves_sampler and not history.loader:  # It may be a copy of one that has moved.
            history.last.epoch = sampler.epoch
        history.loader = loader_state.name

    def _confirm(self, one: Pass, waits: bool) -> None:
        """One rank may have kept an iterator across collectives that had nothing to do with it."""
        check, ballots = one.check, self._ballots
        if check is None or ballots is None or self._is_dealt or self._pid != os.getpid():
            return
        is_doubted = not one.is_finished and (one.is_open or one.requests <= LONGEST_LOOK)
        with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
            if not is_doubted or ballots.have_all_stepped(one.nth, waits):
                ballots.confirmed[one.nth] += 1
                one.check = None
            elif waits:
                one.is_joint, one.check = False, None
                ballots.show_steps(one.nth, -1)
                check.take_back()

    def _join(self, settings: LoaderSettings) -> None:
        """Find out whether this rank takes its share from an order that others use too."""
        dataset, index_sampler = settings.spec.dataset, settings.index_sampler
        history = self._history
        found = self._splitters = splitters(dataset, index_sampler)
        unsure = [one for one in found if given_ranks_of(one) is None]
        if unsure and history.model_is_split:
            raise StokerError(
                f"the model is split over the ranks, so this {name_of(unsure[0])} cannot know "
                "which of them need the same batches. Give it the data-parallel rank= and "
                'num_replicas=, such as mesh["dp"].get_local_rank() and mesh["dp"].size()'
            )
        sharding, dealer = samplers.sharder(index_sampler), samplers.batch_dealer(index_sampler)
        if self._pass.clock is None or (not found and sharding is dealer is None):
            return
        if ranks_of(index_sampler, *found[:1])[1] == 1 and not history.model_is_split:
            return
        self._is_shared, self._store = True, rank_store()
        if history.facts is None:
            marks = [one._stoker_mark() for one in found if offers(one, HasMark)]
            history.facts = type(dataset).__name__, getattr(sharding, "total_size", 0), *marks
        if self._store is not None:
            self._ballots = ballots_of(self._store, history.facts)
            self.look()
            self._unsure = next(iter(unsure), None)
            if not self._pass.trains and self._ballots.validated_at not in (None, self._pass.clock):
                self._refuse_to_validate_alone(self._ballots)

    def _refuse_to_validate_alone(self, ballots: Ballots) -> None:
        if self._unsure is not None and not ballots.has_company():
            raise StokerError(
                f"this rank alone validates on a {name_of(self._unsure)} that is split among all "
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

    def _next_epoch(self, last: Pass, is_whole: bool) -> int:
        this = self._pass
        if not self._is_shared:  # Ranks that cannot be reached may not have looked at it.
            return last.epoch + (last.is_used() if is_whole else last.is_finished)
        if last.is_joint or (last.is_sure and last.is_used()):
            self._history.check.shift += last.is_finished and not last.is_joint
            return last.epoch + 1
        this.passes = last.passes_after(this.clock)
        if not (last.is_used() or last.is_owed):
            return last.epoch
        offer = "used", last.epoch
        if self._ballots is not None and last.ballot is not None:
            with contextlib.suppress(RuntimeError):
                if self._ballots.was_taken(offer, last.ballot):
                    return last.epoch + 1
        # Without a collective since, the others' pass may be the one that this rank now begins.
        after = last.mark() if last.clock != this.clock else None
        this.is_owed = self._meet(offer, last.epoch, after) != {offer}
        return last.epoch + (not this.is_owed)

    def _meet(self, offer: Any, epoch: int, after: Any = None) -> set[Any]:
        this = self._pass
        if self._ballots is not None:
            with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
                return set(self._ballots.meet(offer, epoch, this.passes, this.clock, after))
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
        this, history, resume = self._pass, self._history, self._resumes
        this.requests += 1
        if this.requests == 1:  # Lightning calls `set_epoch` after `iter()`.
            this.epoch = position.owner_epoch() or position.epoch
            this.position = weakref.ref(position)
            self._hand_over(position)
        is_settled = this.is_joint and not history.check.is_due and len(history.rivals) == 1
        clock = this.asked_at if this.clock is None or is_settled else collectives_so_far()
        if this.requests == 1:
            self._clock = this.asked_at = clock
        has_stepped, this.asked_at = clock != this.asked_at, clock
        history.ask(this, has_stepped)
        if resume.loaded is None and resume.position is not None:
            if not this.is_aside:
                resume.followed = resume.position = position
            elif this.is_loop:
                resume.position = position
        history.check.conclude(clock)
        if has_stepped and not (this.is_joint or this.is_aside):
            self._step_together(position, clock)

    def _step_together(self, position: Position, clock: int | None) -> None:
        """Passes that are read side by side count as one, and only in one epoch."""
        this, rivals = self._pass, self._history.rivals
        later = rivals[rivals.index(this) + 1 :] if this in rivals else []
        beside = [one for one in later if one.is_open and one.requests]
        if self._outer.is_open and self._outer.requests > self._outer_requests:
            beside += [self._outer] * self._outer.is_joint
        this.is_joint = all(one.epoch == this.epoch for one in beside)
        if this.is_joint and self._store and not any(one.is_joint for one in beside):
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
        self._pass.check, self._pass.nth = check, check.passes
        with contextlib.suppress(RuntimeError):
            ballots_of(store, self._history.facts).show_steps(check.passes)

    def finish(self, may_raise: bool) -> None:
        this, ballots = self._pass, self._ballots
        self._history.finish(this)
        position = this.position and this.position()
        if position and self._history.last is this and self._resumes.position is not None:
            self._resumes.followed = position
        self.leave()
        if this.is_joint:
            return
        self._history.check.is_in_step = False
        if ballots is None:
            return
        if self.epoch is not None and not (this.is_sure or this.is_aside or self.interrupts()):
            with contextlib.suppress(RuntimeError):
                this.ballot = ballots.stand(("used", this.epoch), this.mark())
        if not this.trains:
            ballots.validated_at = this.clock
        elif ballots.has_trained_since() and may_raise:  # `no_grad` may be inside the loop.
            self._refuse_to_validate_alone(ballots)

    def leave(self) -> None:
        """Nothing more will be asked of it. After a mere look, a state is as it was before."""
        this, outer, resume = self._pass, self._outer, self._resumes
        before, self._before = self._before, None
        was_open, this.is_open = this.is_open, False
        if not (position := this.position and this.position()):
            return
        if was_open or this.is_finished:
            self._confirm(this, waits=False)
            self._hand_over(position)
        if outer.is_open and outer.requests and not outer.is_aside:
            is_look = not (this.is_loop or this.is_finished or this.is_joint)
            is_look |= outer.trains > this.trains or outer.is_joint > this.is_joint
        else:
            is_look = self._is_shared and this.requests == 1 and not this.is_finished
            is_look = is_look and before is not None and not self.has_stepped()
        if is_look and before is not None and self.is_fresh and resume.position is position:
            resume.position = before

    def _hand_over(self, position: Position) -> None:
        if self._mover is not None and self._history.last is self._pass:
            handovers[self._mover] = Handover(position, self._pass)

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
