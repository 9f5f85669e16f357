"""Which samples a pass delivered, so that the ranks' values can be put back in order."""

import array
import hashlib
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from stoker._order import samplers
from stoker._order.order import Order, Ticket
from stoker._order.seeds import key_number

REPEAT = -1
_MOST_KEYS = 1 << 24


class PassLog:
    """Runs of consecutive positions: a pass in order with no skips takes a single one."""

    def __init__(self, order: Order | None) -> None:
        self._order = order
        index_sampler = order and order.index_sampler
        self._runs: list[list[int]] = []
        self._count = 0
        sampler = samplers.unbatched(index_sampler)
        self._strided = isinstance(sampler, DistributedSampler) and _deals_in_turn(sampler)
        self._sampler = sampler
        # Where the padding cannot be worked out, it shows as an index that comes again.
        by_key = order is not None and not self._strided and samplers.rank_and_world()[1] > 1
        self._keys = array.array("q") if by_key else None
        self.too_long = False

    def add(self, ticket: Ticket, rows: int, skipped: frozenset[int], batched: bool) -> None:
        if self._order is None:
            self._extend(self._count, rows)
            return
        kept = [row for row in range(ticket.rows) if row not in skipped] if skipped else None
        if kept is None:
            self._extend(ticket.position, ticket.rows)
        for row in kept or ():
            self._extend(ticket.position + row, 1)
        if self._keys is not None:
            indices = ticket.indices if batched else [ticket.indices]
            if self._count > _MOST_KEYS or not hasattr(indices, "__len__"):
                self._keys, self.too_long = None, self._count > _MOST_KEYS
                return
            self._keys.extend(_identity(k) for row, k in enumerate(indices) if row not in skipped)

    def add_substitute(self, rows: int) -> None:
        self._runs.append([REPEAT, rows])
        self._count += rows
        if self._keys is not None:
            self._keys.extend([REPEAT] * rows)

    def _extend(self, start: int, rows: int) -> None:
        self._count += rows
        if self._runs and self._runs[-1][0] != REPEAT and sum(self._runs[-1]) == start:
            self._runs[-1][1] += rows
        elif len(self._runs) < _MOST_KEYS >> 4:
            self._runs.append([start, rows])
        else:
            self.too_long = True

    def has_substitutes(self) -> bool:
        return any(start == REPEAT for start, _ in self._runs)

    def places(self, drop_padding: bool = True) -> tuple[np.ndarray, np.ndarray | None]:
        """Per delivered sample: its place over all ranks or REPEAT, and its index if needed."""
        runs = [
            np.full(n, REPEAT) if at == REPEAT else np.arange(at, at + n) for at, n in self._runs
        ]
        positions = np.concatenate([np.empty(0, np.int64), *runs])
        rank, world = samplers.rank_and_world(self._sampler)
        places = np.where(positions == REPEAT, REPEAT, positions * world + rank)
        if self._strided and drop_padding:
            assert self._order is not None
            earlier = sum(ranks * samples for ranks, _, samples in self._order.deals)
            places[places + earlier >= len(self._sampler.dataset)] = REPEAT
        return places, None if self._keys is None else np.array(self._keys, np.int64)


def _deals_in_turn(sampler: Any) -> bool:
    """Lightning's wrapper has its own `__iter__`, but leaves the dealing to torch's."""
    own_order = type(sampler).__iter__ is not DistributedSampler.__iter__
    return not own_order or type(sampler).__name__.endswith("DistributedSamplerWrapper")


def _identity(index: Any) -> int:
    """REPEAT stands for an index that cannot be told from others."""
    if isinstance(index, str | bytes):
        digest = hashlib.blake2b(repr(index).encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little") >> 1
    number = key_number(index)
    return number & (1 << 63) - 1 if number or hasattr(index, "__index__") else REPEAT
