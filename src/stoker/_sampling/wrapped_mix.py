"""Moving a weighted `Mix` on from epoch to epoch, when it is inside a `Subset` or `ConcatDataset`.

Each of its indices then goes round samples that no other index has. So the parts of a split, such
as those of `random_split`, never come to share a sample.
"""

import bisect
import operator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from stoker._inspect.wrappers import step_inside
from stoker._sampling.mix import Mix

_WRAPPERS = Subset, ConcatDataset  # Exactly these: a subclass may know what each index holds.


class InEpoch(int):
    """An index that knows its epoch."""

    epoch: int


def in_epoch(index: Any, epoch: int) -> InEpoch:
    key = InEpoch(operator.index(index))
    key.epoch = epoch
    return key


def wrapped_mixes(dataset: Any) -> list[Mix]:
    """The Mixes inside these wrappers of which an epoch holds only a part."""
    mixes, pending = [], [dataset] if type(dataset) in _WRAPPERS else []
    while pending:
        if type(one := pending.pop()) in _WRAPPERS:
            pending += one.datasets if type(one) is ConcatDataset else [one.dataset]
        elif type(one) is Mix and one._leaves_samples_out():
            mixes.append(one)
    return mixes


def resolved(dataset: Any, key: Any) -> tuple[Any, Any]:
    """The dataset inside the wrappers that has the sample of `key`, and its key there."""
    if type(key) is not InEpoch:
        return dataset, key
    epoch, key = key.epoch, int(key)
    while type(dataset) in _WRAPPERS and (step := step_inside(dataset, key)):
        _, dataset, key = step
    return dataset, _own_sample(dataset, key, epoch) if type(dataset) is Mix else key


def read(dataset: Any, key: Any) -> Any:
    inner, key = resolved(dataset, key)
    return inner[key]


def _own_sample(mix: Mix, index: Any, epoch: int) -> tuple[int, Any]:
    """Index n of a source's share of `count` has the samples n, n + count, and so on."""
    index = range(len(mix))[index]
    source = bisect.bisect_right(mix._starts, index) - 1
    own = range(
        (index - mix._starts[source]) % mix._sizes[source], mix._sizes[source], mix._counts[source]
    )
    lap, turn = divmod(epoch, len(own))
    if type(nested := mix._sources[source]) is Mix:
        return source, _own_sample(nested, own[turn], lap)
    return source, own[turn]
