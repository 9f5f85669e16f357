"""One epoch's index order: pulled as the stock loader pulls it, and able to start midway."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from stoker._errors import StokerError
from stoker._order import generators, samplers
from stoker._order.mix import Mix
from stoker._order.seeds import key_number
from stoker._order.source_batches import SourceBatches


class Ticket(NamedTuple):
    """One batch to be loaded."""

    number: int
    position: int  # Of its first sample in the epoch.
    rows: int
    keys: Any  # What the dataset is asked for.
    indices: Any  # What the sampler said; differs from `keys` only for a Mix.
    sampler_state: Any = None


class Order:
    def __init__(self, index_sampler: Any, batched: bool, dataset: Any, epoch: int) -> None:
        self.index_sampler = index_sampler
        self.epoch = epoch
        self.pulled = 0
        self.exhausted = False
        self.deals: list[list[int]] = []  # World size, batches and samples of earlier deals.
        self._batched = batched
        self._mix = dataset if isinstance(dataset, Mix) else None
        self._position = 0
        self._sampler = samplers.unbatched(index_sampler)
        # torch's batching is redone here, to reach the iterator inside it.
        self._batch_size = index_sampler.batch_size if type(index_sampler) is BatchSampler else 0
        self._iterator: Iterator[Any] | None = None
        self._stateful = False
        self._waiting: deque[Ticket] = deque()
        self._origin: dict[str, Any] = {"at_iter": {}, "at_pull": None, "sampler_epoch": None}
        self._sampler_at_start: Any = None
        self._follows_epoch: int | None = None
        self._was_loaded = False
        self._length: int | None = None
        own = self._sampler.sampler if isinstance(self._sampler, SourceBatches) else self._sampler
        self.predictable = samplers.is_torchs_own(own)
        self.generator = samplers.own_generator(index_sampler)

    def open(self) -> None:
        """Stock's `iter()` on the index sampler."""
        if not self._batch_size:
            before = self._capture()
            self._start_iterator()
            self._origin["at_iter"] = generators.changed(before, self._capture())

    def _start_iterator(self) -> None:
        if (keeper := samplers.epoch_keeper(self.index_sampler)) is not None:
            self._origin["sampler_epoch"] = keeper.epoch
        self._sampler_at_start = self.sampler_state()
        if not self.deals:
            self._iterator = iter(self._sampler)
        elif isinstance(self._sampler, SourceBatches):
            self._iterator = self._sampler.after([(world, steps) for world, steps, _ in self.deals])
        else:
            consumed = sum(world * samples for world, _, samples in self.deals)
            self._iterator = iter(samplers.deal_remainder(self._sampler, consumed))
        self._stateful = samplers.is_stateful(self._sampler) or samplers.is_stateful(self._iterator)

    def close(self) -> None:
        self._iterator = None

    def pull(self) -> Ticket | None:
        return self._waiting.popleft() if self._waiting else self._pull()

    def withdraw(self, numbers: Sequence[int]) -> dict[int, Ticket]:
        """Take out batches that were delivered out of turn before a resume."""
        gone = {ticket.number: ticket for ticket in self._waiting if ticket.number in numbers}
        self._waiting = deque(ticket for ticket in self._waiting if ticket.number not in gone)
        return gone

    def peek(self) -> Ticket | None:
        if (ticket := self.pull()) is not None:
            self._waiting.appendleft(ticket)
        return ticket

    def _pull(self) -> Ticket | None:
        if self.exhausted:
            return None
        if self._origin["at_pull"] is not None:
            return self._next_ticket()
        keeper = samplers.epoch_keeper(self.index_sampler)
        if keeper is not None and self._follows_epoch is not None:
            if keeper.epoch < self._follows_epoch:  # Nobody has called `set_epoch`.
                keeper.set_epoch(self._follows_epoch + 1)
            self.open()
        before = self._capture()
        self._origin["at_pull"] = {}
        if keeper is not None:
            self._origin["sampler_epoch"] = keeper.epoch
            self.epoch = keeper.epoch or self.epoch
        if self._batch_size:
            self._start_iterator()
        ticket = self._next_ticket()
        if ticket is None and self._was_loaded:  # Its state said "at the end".
            self.exhausted = False
            self._start_iterator()
            ticket = self._next_ticket()
        self._origin["at_pull"] = generators.changed(before, self._capture())
        return ticket

    def _next_ticket(self) -> Ticket | None:
        assert self._iterator is not None
        if self._batch_size:
            indices: Any = list(itertools.islice(self._iterator, self._batch_size))
            short = self.index_sampler.drop_last and len(indices) < self._batch_size
            self.exhausted = short or not indices
        else:
            indices = next(self._iterator, self)
            self.exhausted = indices is self
            if type(indices) is list or (self._batched and isinstance(indices, Iterator)):
                indices = list(indices)  # The sampler may go on to reuse its list.
        if self.exhausted:
            self._iterator = None
            return None
        rows = _count(indices) if self._batched else 1
        keys = indices if self._mix is None else self._locate(indices)
        state = self.sampler_state() if self._stateful else None
        ticket = Ticket(self.pulled, self._position, rows, keys, indices, state)
        self.pulled += 1
        self._position += rows
        return ticket

    def _locate(self, indices: Any) -> Any:
        assert self._mix is not None
        spread = samplers.shuffles(self.index_sampler)
        if self._batched:
            return [self._mix._locate(index, self.epoch, spread) for index in indices]
        return self._mix._locate(indices, self.epoch, spread)

    def ends_after(self, delivered: int) -> bool:
        """Whether the epoch has no more than `delivered` batches, as far as can be known."""
        if delivered < self.pulled or not delivered:
            return False
        if not self.exhausted and self._iterator is not None:
            if self._length is None:
                try:
                    self._length = len(self.index_sampler)
                except (TypeError, NotImplementedError):
                    self._length = -1
            # Pulling early is visible, so it is done only where the end is expected.
            if delivered == self._length or self.deals:
                self.peek()
        return self.exhausted and delivered == self.pulled

    def _capture(self) -> generators.States:
        if self.generator is None and self.predictable:
            return {"torch": generators.state_of(torch.default_generator)}
        states = {} if self.predictable else generators.capture_globals()
        if self.generator is not None:
            states["own"] = generators.state_of(self.generator)
        return states

    def _restore(self, states: generators.States) -> None:
        generators.restore_globals(states)
        if "own" in states and self.generator is not None:
            generators.set_state(self.generator, states["own"])

    def sampler_state(self) -> dict[str, Any] | None:
        owners = {"sampler": self._sampler, "iterator": self._iterator}
        if self._iterator is self._sampler:
            del owners["iterator"]
        states = {n: o.state_dict() for n, o in owners.items() if samplers.is_stateful(o)}
        return copy.deepcopy(states) or None

    def follow(self, ended: dict[str, Any]) -> None:
        """Make this the epoch after one that ended in an earlier run."""
        self._load_sampler_state(ended["sampler"])
        self._was_loaded = ended["sampler"] is not None
        self._follows_epoch = ended["sampler_epoch"]

    def waits_for_set_epoch(self) -> bool:
        """Lightning, resuming, makes its iterator first and calls `set_epoch` afterwards."""
        return self._follows_epoch is not None and not self.pulled

    def _load_sampler_state(self, states: dict[str, Any] | None) -> None:
        if states and "sampler" in states:
            if not samplers.is_stateful(self._sampler):
                raise StokerError("the state is from a sampler with a state_dict; this has none")
            self._sampler.load_state_dict(copy.deepcopy(states["sampler"]))

    def save(self, last: Ticket | None, out_of_turn: Sequence[int]) -> dict[str, Any]:
        """The state once `last`, every batch before it and those `out_of_turn` are delivered."""
        origin = dict(self._origin)
        if origin["at_pull"] is None:  # Nothing is drawn yet: it would be drawn from here.
            keeper = samplers.epoch_keeper(self.index_sampler)
            origin["sampler_epoch"] = keeper and keeper.epoch
            fixed = samplers.sharder(self.index_sampler) or not samplers.shuffles(
                self.index_sampler
            )
            origin["at_pull"] = {} if fixed else self._capture()
        return {
            **origin,
            "batches": last.number + 1 if last else 0,
            "samples": last.position + last.rows if last else 0,
            "out_of_turn": list(out_of_turn),
            "check": last and key_number(last.indices),
            "sampler": last.sampler_state if last else self._sampler_at_start,
            "pulled": self.pulled + self.exhausted,
            "deals": [list(one) for one in self.deals],
        }

    def can_deal_again(self) -> bool:
        sampler = (
            self._sampler.sampler if isinstance(self._sampler, SourceBatches) else self._sampler
        )
        return type(sampler) is DistributedSampler

    def resume(self, saved: dict[str, Any], world: int, same_rank: bool) -> Ticket | None:
        """Move to where `save` was called, and return the last batch delivered before it."""
        keeper = samplers.epoch_keeper(self.index_sampler)
        if keeper is not None and saved["sampler_epoch"] is not None:
            keeper.set_epoch(saved["sampler_epoch"])
            self.epoch = keeper.epoch or self.epoch
        self.deals = [list(one) for one in saved["deals"]]
        if world != samplers.rank_and_world(self.index_sampler)[1]:
            self.deals.append([world, saved["batches"], saved["samples"]])
            saved = {**saved, "batches": 0, "pulled": 0}
        # If the user has put the generators back to before the first draw, that draw is still due.
        due = not saved["pulled"] and saved["at_pull"] == self._capture()
        with generators.globals_preserved():
            last = self._replay(saved, same_rank)
            after = generators.capture_globals()
        if due:
            generators.restore_globals(after)
        return last

    def _replay(self, saved: dict[str, Any], same_rank: bool) -> Ticket | None:
        states, batches = saved["sampler"], saved["batches"]
        self._load_sampler_state(states)
        self._restore(saved["at_pull"] if self._batch_size else saved["at_iter"])
        self._start_iterator()
        if not self._batch_size:
            self._restore(saved["at_pull"])
        self._origin.update(at_iter=saved["at_iter"], at_pull=saved["at_pull"])
        last = None
        if batches and states:
            if "iterator" in states:
                self._iterator.load_state_dict(copy.deepcopy(states["iterator"]))  # type: ignore[union-attr]
            self.pulled, self._position = batches, saved["samples"]
            last = Ticket(batches - 1, self._position, 0, None, None, states)
        elif batches:
            last = self._skip(batches, saved["samples"])
            if last is None or (same_rank and key_number(last.indices) != saved["check"]):
                raise StokerError(
                    f"cannot resume: replaying the {type(self._sampler).__name__} does not give "
                    "the order that was saved. Its seed or data differ, or it has state of its "
                    "own: then give it state_dict() and load_state_dict()."
                )
        # What had been prefetched is pulled now, so that the generators end up where they were.
        while self.pulled < max(saved["pulled"], 1) and not self.exhausted:
            if (ticket := self._next_ticket()) is not None:
                self._waiting.append(ticket)
        return last

    def _skip(self, batches: int, samples: int) -> Ticket | None:
        assert self._iterator is not None
        deque(itertools.islice(self._iterator, (batches - 1) * (self._batch_size or 1)), maxlen=0)
        self.pulled = batches - 1
        last = self._next_ticket()
        self._position = samples
        return last and last._replace(position=samples - last.rows)


def _count(indices: Any) -> int:
    try:
        return len(indices)
    except TypeError:  # `__getitems__` may take anything, such as a slice.
        return 1
