import collections
import itertools
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_kit import quick

import stoker
from stoker._datasets.packs.shard_sampler import ShardSampler


class Shards(list):
    """As much of a pack as the sampler looks at. Each sample is the number of its shard."""

    def __init__(self, sizes):
        super().__init__(number for number, size in enumerate(sizes) for _ in range(size))
        starts = [0, *itertools.accumulate(sizes)]
        self.fetched = set()
        found = types.SimpleNamespace(
            starts=starts, room=lambda: None, fetch_ahead=self.fetched.update
        )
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


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize(("workers", "taken"), [(0, 1), (0, 8), (0, 10), (1, 8), (0, 14)])
def test_a_resumed_epoch_fetches_only_the_shards_that_are_left(workers, taken):
    def loader(pack, rank, window=2):
        sampler = ShardSampler(pack, 2, rank, window=window)
        return stoker.DataLoader(range(len(pack)), 4, sampler=sampler, num_workers=workers)

    first, pack = loader(Shards([10] * 12), 0), Shards([10] * 12)
    first.sampler.set_epoch(3)
    batches = iter(first)
    list(itertools.islice(batches, taken))
    state = first.state_dict()
    for rank in (0, 1):  # Lightning hands every rank the state of rank 0.
        whole, resumed = loader(Shards([10] * 12), rank), loader(pack, rank)
        whole.sampler.set_epoch(3)
        pack.fetched.clear()
        resumed.load_state_dict(state)
        left = [batch.tolist() for batch in resumed]
        assert left == [batch.tolist() for batch in whole][taken:]
        assert pack.fetched == {pack[index] for batch in left for index in batch}
    other = loader(pack, 0, window=3)
    with pytest.raises(stoker.StokerError, match="window was 2, and now it is 3"):
        other.load_state_dict(state)
        list(other)
