"""What stoker's own datasets and samplers offer to its loader, beyond what torch asks of them.

The names have a prefix so that they cannot collide with a subclass's.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Protocol


class FillsBatches(Protocol):
    """A dataset that can make a collated batch at once."""

    def _stoker_batch(self, keys: Sequence[Any]) -> Any:
        """What the default collate makes of these samples, or NotImplemented."""


class LiesInFolder(Protocol):
    """A dataset that reads a folder of its own."""

    def _stoker_pack_folder(self) -> str | None:
        """The folder that each node of a Ray cluster has to see, if it is a local one."""


class TravelsOtherwise(Protocol):
    """A part of a dataset that refers to something on this host."""

    def _stoker_reduce_for_cluster(self) -> Any:
        """As `__reduce__`, for another host."""


class SplitsByRank(Protocol):
    """A stream or a sampler that takes its rank's share by itself."""

    _stoker_given_ranks: tuple[int, int] | None  # The rank and the count, if it was told them.


class HasMark(Protocol):
    """A stream or a sampler whose order follows from its arguments and the epoch."""

    def _stoker_mark(self) -> Any:
        """A plain value that is equal for those with the same order, in any process."""


class DealsBatches(Protocol):
    """A batch sampler that can start anywhere in an epoch."""

    def _stoker_batches(self, epoch: int, deals: Any = (), skip: int = 0) -> Iterator[Any]:
        """This rank's batches after `skip`, of what `deals` to other numbers of ranks have left."""


def offers(value: Any, protocol: type) -> bool:
    """It asks the class, since a wrapper that changes the samples may forward attributes."""
    return all(hasattr(type(value), name) for name in _names_in(protocol))


@functools.cache
def _names_in(protocol: type) -> list[str]:
    declared = *vars(protocol), *inspect.get_annotations(protocol)
    return [name for name in declared if name.startswith("_stoker_")]
