"""Saving a loader's state, loading one, and starting each epoch afresh or from such a state."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stoker._checkpoint import identity, state_checks, state_format, stream_deal
from stoker._checkpoint.handover import Handover, handovers
from stoker._checkpoint.position import Position
from stoker._checkpoint.state_format import State
from stoker._rng import generators
from stoker._rng.continuation import Continuation
from stoker._sampling import samplers
from stoker._sampling.reader import Reader, given_ranks_of, ranks_of
from stoker._sampling.sampler_iterator import SamplerIterator
from stoker._sampling.source_batches import chosen_sampler
from stoker._sampling.stream_mix import StreamMix
from stoker._sampling.stream_state import state_loses_samples

_FORMAT = "stoker.DataLoader"
_FEW_RANKS = 16  # Among more, only the first rank's state holds every rank's place in a stream.


@dataclass
class ResumeState:
    """What a loader keeps between epochs so that it can be saved and resumed."""

    position: Position | None = None  # Of the pass that a state describes.
    followed: Position | None = None  # Of the pass that the next one follows.
    loaded: State | None = None  # From `load_state_dict`. It takes effect at the next `iter()`.
    continuation: Continuation = field(default_factory=lambda: Continuation({}))
    is_reseeded: bool = False  # The script seeds the generator alike before every epoch.


@dataclass
class Checkpointer:
    """A loader's `ResumeState`, together with the present settings that decide its order."""

    resume: ResumeState
    dataset: Any
    index_sampler: Any  # None for a stream.
    batched: bool
    batch_size: int | None
    generator: torch.Generator | None
    workers: int
    persistent: bool
    in_order: bool
    warn_once: Callable[[str, str], None]  # Given a topic and a text.
    drop_last: bool = False
    splits_ranks: bool = True  # False if a framework deals a stream's batches to the ranks itself.

    def save(self, end_epoch: bool, with_peers: bool = True) -> State:
        state = self.save_at(self.resume.position, end_epoch or None, with_peers)
        may_grow = identity.may_deal_again(self.index_sampler) or self._deals_stream()
        return state_format.with_own_copy(state, may_grow)

    def _ranks(self) -> tuple[int, int]:
        return ranks_of(self.index_sampler, self.dataset)

    def _deals_stream(self) -> bool:
        return self.splits_ranks and stream_deal.can_deal(self.dataset)

    def _peers(
        self, position: Position, delivered: int, reads: bool, is_over: bool = False
    ) -> dict[str, Any]:
        """What it takes to find the other ranks' places in a stream. It waits for none of them."""
        (rank, world), steps = self._ranks(), delivered + position.repeats
        records = {}
        if position.records is not None and reads and (rank == 0 or world <= _FEW_RANKS):
            most = math.inf if is_over else steps
            records = stream_deal.posted_records(position.records, rank, world, steps, most)
        origin = position.origin if len(records) < world - 1 else None
        return {"steps": steps, "drop_last": self.drop_last, "records": records, "origin": origin}

    def save_at(
        self, position: Position | None, over: bool | None, with_peers: bool = True
    ) -> State:
        """The stored state at a position. `over` overrules its view of whether the epoch ended."""
        if position is None and self.resume.loaded is not None:
            return state_format.write_loader(self.resume.loaded)
        with self.resume.continuation.in_force():
            if position is None:
                place = self._unread()
            else:
                place = position.as_received().save(self.persistent or not self.workers, over)
            shared = self._capture_globals()
        rank, world = self._ranks()
        own = self._own_generators()
        state = {
            "format": _FORMAT,
            "version": state_format.VERSION,
            "loader": identity.describe(self.dataset, self.index_sampler, self.batch_size),
            "rank": rank,
            "world": world,
            "persistent": self.persistent,
            "in_order": self.in_order or not self.workers,
            "generators": generators.capture(own),
            "seeds": identity.initial_seeds(own),
            "globals": shared,
            "peers": None,
            "is_old": False,
            "earlier": None,
        }
        has_peers = with_peers or position is None or position.origin is None
        if position is not None and place["midway"] and has_peers and self._deals_stream():
            state["peers"] = self._peers(position, place["delivered"], reads=with_peers)
        if position is not None and isinstance(self.dataset, StreamMix):
            place |= self._places_of_mix(position, place, state["peers"], with_peers)
        return state_format.write_loader(state | place)

    def left_with(self, *objects: Any) -> Handover | None:
        """What an earlier loader has left with one of them, if it read this rank's share."""
        keys = (one for one in objects if type(one).__hash__ is object.__hash__)
        left = next((handovers[one] for one in keys if one in handovers), None)
        return left if left and left.position().layout[:2] == self._layout(0)[:2] else None

    def _unread(self) -> State:
        """The place of a new loader: where the last one left the same `Stream` or the like."""
        left = self.left_with(self.dataset, *samplers.layers(self.index_sampler))
        previous = left.position() if left else None
        position = self._new_position(previous.following_epoch() if previous else 0)
        place = position.save(carries_over=False, over=True)  # As if an epoch had just ended.
        place |= {"epoch": position.epoch, "sampler_epoch": position.owner_epoch()}
        place["base_seed"] = None
        if previous is not None and isinstance(self.dataset, StreamMix):
            place["earlier"] = self._earlier_for(position, previous)
        return place

    def _places_of_mix(self, position: Position, place: State, peers: Any, reads: bool) -> State:
        if not place["midway"]:  # Persistent copies keep their generators.
            streams = [cursor | {"saved": None} for cursor in place["streams"]]
            return {"streams": streams, "earlier": self._ended(position, reads)}
        lacks_peers = peers and not peers["origin"] and len(peers["records"]) < self._ranks()[1] - 1
        may_be_peek = place["delivered"] <= 1
        return {"earlier": position.earlier if lacks_peers or may_be_peek else None}

    def _layout(self, epoch: int) -> Reader:
        ranks = self._ranks() if self.splits_ranks else given_ranks_of(self.dataset) or (0, 1)
        return Reader(*ranks, 0, max(1, self.workers), epoch, self.batch_size or 1)

    def _ended(self, position: Position, reads: bool = True) -> State | None:
        """The record of the epoch of a Mix of streams, for the next one to carry on from."""
        own: State = stream_deal.record_of(position.as_received().record()) | {
            "rank": position.layout.rank,
            "world": position.layout.world,
            "in_order": self.in_order or not self.workers,
            "loader": {"batch size": position.layout.batch_size},
            "finished": position.finished,
            "epoch": position.epoch,
            "sampler_epoch": position.begun_epoch(),
        }
        peers = None
        if self._deals_stream():
            peers = self._peers(position, own["delivered"], reads, position.finished)
        return stream_deal.ended_epoch(own, peers, position.earlier)

    def _carry(self, position: Position, earlier: State | None) -> None:
        """Have a Mix's streams start where the epoch `earlier` left them."""
        position.earlier = earlier
        starts = stream_deal.carried_into(self.dataset, earlier, position.layout)
        pairs = zip(position.cursors, starts, strict=True)
        position.cursors = [own._replace(saved=start.saved) for own, start in pairs]
        position.is_restored |= earlier is not None

    def _earlier_for(self, position: Position, previous: Position) -> State | None:
        """An epoch that is asked for again starts as it did then, as one does after a mere look."""
        now, then = position.epoch, previous.epoch
        if self.dataset._epoch_is_set:
            now, then = position.owner_epoch() or 0, previous.begun_epoch() or previous.epoch
        if now < then:
            return None
        is_again = now == then or position.epoch == previous.epoch
        is_again &= previous.earlier is not None or not previous.is_restored  # Its start is known.
        return previous.earlier if is_again else self._ended(previous)

    def with_present_globals(self, state: State) -> State:
        """For a framework that reads ahead, and hands out a state from before the step's draws."""
        if self.resume.position is None:
            return state
        with self.resume.continuation.in_force():
            return state_format.with_globals(state, self._capture_globals())

    def _own_generators(self) -> dict[str, Any]:
        own = samplers.own_generators(self.index_sampler)
        if generators.is_private(self.generator) and self.generator not in own.values():
            own["loader"] = self.generator
        return own

    def _capture_globals(self) -> generators.States:
        """The states of those global generators that later epochs may draw from."""
        sampler, drawn = self.index_sampler, generators.GLOBALS
        if self.workers if sampler is None else samplers.is_torchs_own(chosen_sampler(sampler)):
            has_own = generators.is_private(self.generator)
            has_own &= sampler is None or bool(samplers.own_generators(sampler))
            drawn = {} if has_own else generators.TORCH_GLOBAL
        return {} if self.resume.is_reseeded else generators.capture(drawn)

    def read(self, stored: Mapping[str, Any]) -> State | None:
        """A checked copy of a stored state. An empty one means a fresh start, and gives None."""
        if isinstance(stored, Mapping) and not stored:
            return None
        state = state_format.read_loader(state_format.own_copy(stored), _FORMAT)
        state_checks.check_loader(state, self._own_generators())
        self._check_fits(state)
        return state

    def _check_fits(self, state: State) -> None:
        description = identity.describe(self.dataset, self.index_sampler, self.batch_size)
        if self._deals_stream() and state["midway"]:
            identity.check_description(state, description, free={"batch size"})
        else:
            identity.check_fits(
                state, description, self.index_sampler, self.dataset, max(1, self.workers)
            )

    def adopt(self, state: State | None) -> None:
        """Take a state from `read`. Generators are set at once: other loaders may share them."""
        sampler, resume = self.index_sampler, self.resume
        resume.position, resume.followed, resume.loaded = None, None, state
        rank = self._ranks()[0]
        usable = identity.usable_globals(state, sampler, rank) if state else {}
        resume.continuation = Continuation(usable)
        if state is None:
            return
        own: generators.Generators = self._own_generators()
        if rank != state["rank"]:
            shared = samplers.own_generators(sampler) if identity.shares_draws(sampler) else {}
            own = {**identity.alike_generators(state, own), **shared}
        generators.restore(own, state["generators"])

    def begin_epoch(self, served: Position | None, epoch: int | None = None) -> Position:
        """`served` is the last epoch of persistent workers that are still running.

        `epoch` is the one that the ranks have agreed on, in place of this loader's own count.
        """
        resume, state = self.resume, self.resume.loaded
        if state is not None:
            resume.continuation.begin()
        with resume.continuation.in_force():
            if state is None:
                resume.position = self._next_epoch(served, epoch)
            else:
                self._check_fits(state)  # The process group may have come into being since.
                resume.position = self._midway(state) if state["midway"] else self._after(state)
        resume.followed = resume.position
        return resume.position

    def _new_position(self, epoch: int) -> Position:
        sampler, order = self.index_sampler, None
        if sampler is not None:
            order = SamplerIterator(sampler, self.batched, self.dataset, epoch)
            order.continuation = self.resume.continuation
        owner = samplers.epoch_owner(self.dataset) if order is None else order.epoch_owner
        return Position(order, owner, epoch, self._layout(epoch))

    def _next_epoch(self, served: Position | None, epoch: int | None) -> Position:
        previous = self.resume.followed
        if epoch is None:
            epoch = 0 if previous is None else previous.following_epoch()
        position = self._new_position(epoch)
        if served is not None:
            position.cursors = [cursor.next_epoch() for cursor in served.cursors]
        if previous is not None and isinstance(self.dataset, StreamMix):
            self._carry(position, self._earlier_for(position, previous))
        self._draw(position, (served.base_seed, served.round) if served else None)
        if previous is not None and served is None:
            self.resume.is_reseeded = position.base_seed == previous.base_seed
        return position

    def _after(self, ended: State) -> Position:
        """The start of the epoch after `ended`, which stays loaded: `iter()` may come twice."""
        if self.resume.position is None:
            ended["generators"] = generators.capture(self._own_generators())
        generators.restore(self._own_generators(), ended["generators"])
        position = self._new_position(ended["epoch"])
        position.follow(ended)
        if isinstance(self.dataset, StreamMix):
            self._carry(position, ended["earlier"])
            position.cursors = [one._replace(is_old=ended["is_old"]) for one in position.cursors]
        carries = ended["persistent"] and self.persistent and ended["base_seed"] is not None
        self._draw(position, (ended["base_seed"], ended["round"]) if carries else None)
        return position

    def _draw(self, position: Position, seeded: tuple[int, int] | None) -> None:
        """Draw what torch's loader draws, in its order. Persistent workers are `seeded` once."""
        if position.order is not None:
            position.order.open()
        if seeded is None:
            position.base_seed = generators.draw_seed(self.generator)
            position.opens_twice = self.workers > 0
        else:
            position.base_seed, position.round = seeded[0], seeded[1] + 1

    def _deal_stream(self, position: Position, state: State) -> None:
        old = stream_deal.layout_of(state)
        new = position.layout._replace(is_old=old.is_old)
        steps = state["peers"]["steps"] if state["peers"] else state["delivered"]
        position.origin, position.repeats = state, steps - state["delivered"]
        if new != old:
            position.cursors, position.turn, is_spent = stream_deal.cursors_for(
                self.dataset, state, new
            )
            position.delivered, position.repeats = steps if new.world == old.world else 0, 0
            position.may_be_over = is_spent or (new.world == old.world and steps > 0)

    def _midway(self, state: State) -> Position:
        position = self._new_position(state["epoch"])
        position.resume(state, identity.deals_again(state, self.index_sampler))
        position.earlier = state["earlier"]
        if self._deals_stream():
            self._deal_stream(position, state)
        fix = "Give it state_dict() and load_state_dict() to resume at once."
        if position.order is None:
            replayed = any(
                c.batches and (c.saved is None or c.places) and not c.ended
                for c in position.cursors
            )
            what, cost = self.dataset, "loads and drops every item up to there"
            if state_loses_samples(what):
                fix = "Its own state leaves out the shuffle buffer, whose samples would be lost."
        else:
            what = samplers.users_own(self.index_sampler)
            cost = "pulls and drops every index up to there"
            replayed = state["delivered"] and what is not None and not state["order"]["snapshot"]
        if replayed:
            self.warn_once(
                "replay",
                f"{type(what).__name__} has no state that says exactly where it was, so it is "
                f"replayed from the epoch's start, which {cost}. {fix}",
            )
        self.resume.loaded = None
        return position
