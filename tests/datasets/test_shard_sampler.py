import collections
import itertools
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_kit import quick

from stoker._datasets.shard_sampler import ShardSampler


class Shards(list):
    """As much of a pack as the sampler looks at. Each sample is the number of its shard."""

    def __init__(self, sizes):
        super().__init__(number for number, size in enumerate(sizes) for _ in range(size))
        starts = [0, *itertools.accumulate(sizes)]
        found = types.SimpleNamespace(starts=starts, room=lambda: None, fetch_ahead=len)
        self._shards = lambda: found


@quick
@given(st.lists(st.integers(1, 9), max_size=8), st.integers(1, 5), st.booleans(), st.integers(1, 3))
def test_ranks_get_equal_parts_that_cover_the_pack(sizes, ranks, drop_last, window):
    pack = Shards(sizes)
    samplers = [ShardSampler(pack, ranks, rank, 3, drop_last, window) for rank in range(ranks)]
    parts = [list(sampler) for sampler in samplers]
    share = len(pack) // ranks if drop_last else -(-len(pack) // ranks)
    assert {*map(len, parts), *map(len, samplers)} == {share}
    counts = collections.Counter(itertools.chain(*parts))
    assert len(counts) == min(len(pack), share * ranks) and set(counts) <= set(range(len(pack)))
    # Only the shards at the cuts, and those that pad, are needed twice.
    assert sum(len({pack[index] for index in part}) for part in parts) < len(sizes) + 2 * ranks


def test_a_few_shards_are_open_at_a_time_and_each_epoch_differs():
    pack = Shards([50] * 12)
    sampler = ShardSampler(pack, window=3)
    order = list(sampler)
    assert [len({pack[i] for i in order[at : at + 150]}) for at in range(0, 600, 150)] == [3] * 4
    assert len({pack[index] for index in order[:20]}) == 3 and list(sampler) == order
    sampler.set_epoch(1)
    assert {pack[i] for i in list(sampler)[:150]} != {pack[i] for i in order[:150]}
    with pytest.raises(ValueError, match="window"):
        ShardSampler(pack, window=0)


def test_a_sampler_made_before_the_process_group_still_splits(monkeypatch):
    pack = Shards([5] * 4)
    sampler = ShardSampler(pack)
    sampler.set_epoch(3)
    assert len(sampler) == 20
    for name, value in {"is_initialized": True, "get_world_size": 2, "get_rank": 1}.items():
        monkeypatch.setattr(f"torch.distributed.{name}", lambda value=value: value)
    expected = ShardSampler(pack, 2, 1)
    expected.set_epoch(3)
    assert list(sampler) == list(expected) and len(sampler) == 10
