"""Checks that every rank of a gloo group runs. torchrun starts this file; mp.spawn calls `run`."""

import datetime
import tempfile
import warnings
from collections import Counter

import many_kit as kit
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler, Subset

from stoker import DataLoader, Mix, StokerError, StokerWarning, Zip

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


def sharded(dataset, batch_size=4, shuffle=False, **options):
    sampler = DistributedSampler(dataset, shuffle=shuffle)
    return DataLoader(dataset, batch_size, sampler=sampler, **options)


def gathered(loader):
    with torch.no_grad():  # An evaluation, in which ranks may have unequal numbers of batches.
        return loader.gather(kit.flat(loader))


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def check_any_length_and_any_kind_of_values(rank, world):
    for length in (0, 1, 2, 3, 12, 37):
        loader = sharded(range(length), **(WORKERS if length == 37 else {}))
        ids = torch.tensor(kit.flat(loader), dtype=torch.int64)
        assert torch.equal(loader.gather(ids), torch.arange(length))
        table = loader.gather({"id": ids, "row": ids[:, None].expand(-1, 3).bfloat16()})
        assert table["row"].shape == (length, 3) and table["row"].dtype == torch.bfloat16
        assert torch.equal(table["row"][:, 2].long(), table["id"])
        objects = [{"name": f"clip {n}", "boxes": torch.ones(n)} for n in ids.tolist()]
        assert [len(one["boxes"]) for one in loader.gather(objects)] == list(range(length))
        assert loader.gather(ids.numpy()).tolist() == list(range(length))


def check_under_inference_mode_and_with_gradients(rank, world):
    loader = sharded(range(7))
    with torch.inference_mode():
        assert loader.gather(torch.cat(list(loader)) * 2).tolist() == list(range(0, 14, 2))
    scores = torch.cat(list(loader)) * torch.ones((), requires_grad=True)
    assert loader.gather(scores).tolist() == list(range(7))


def check_the_samplers_order_is_kept(rank, world):
    alone = DistributedSampler(range(23), 1, 0)
    for options in ({}, {"in_order": False, **WORKERS}):
        loader = sharded(range(23), 2, True, **options)
        loader.sampler.set_epoch(4), alone.set_epoch(4)
        assert gathered(loader) == list(alone)


def check_dropped_tails(rank, world):
    assert gathered(sharded(range(23), drop_last=True)) == list(range(23))
    assert gathered(sharded(range(29), drop_last=True)) == list(range(24))
    sampler = DistributedSampler(range(7), shuffle=False, drop_last=True)
    assert gathered(DataLoader(range(7), sampler=sampler)) == list(range(6))


def check_skipped_samples(rank, world):
    bad = {0, 5, 2 * world, 3 * world, 12}  # With a whole batch of rank 0, and the padding.
    for options in ({}, WORKERS):
        loader = sharded(kit.Broken(13, bad), 2, on_error="skip", **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", StokerWarning)
            assert gathered(loader) == [n for n in range(13) if n not in bad]


def check_samplers_of_the_users_own(rank, world):
    block = -(-11 // world)
    for indices in (
        [n % 11 for n in range(rank * block, (rank + 1) * block)],
        list(range(rank, 11, world)),
        list(range(11)) if rank == 1 else [],
    ):
        assert gathered(DataLoader(range(11), 3, sampler=indices)) == list(range(11))
    table = {("page", n / 2): n for n in range(5)}
    keys = [*table, *table][rank : -(-5 // world) * world : world]
    assert gathered(DataLoader(table, 2, sampler=keys)) == list(range(5))


def check_ranks_that_share_a_place_in_the_sampler(rank, world):
    sampler = DistributedSampler(range(9), world - 1, rank % (world - 1), shuffle=False)
    assert gathered(DataLoader(range(9), 2, sampler=sampler)) == list(range(9))


def check_loaders_with_no_distributed_sampler(rank, world):
    assert gathered(DataLoader(range(9), 2)) == list(range(9))
    own = Subset(range(12), range(rank, 12, world))
    assert gathered(DataLoader(own, 2)) == list(range(12))
    with pytest.warns(StokerWarning, match="dataset of its own"):
        assert gathered(DataLoader(range(rank, 12, world), 2)) == list(range(12))


def check_streams_of_unequal_length(rank, world):
    class Share(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(rank, 7, world))

    assert gathered(DataLoader(Share(), 2)) == list(range(7))


def check_a_mistake_on_one_rank_is_raised_on_all(rank, world):
    loader = sharded(range(12))
    with pytest.raises(StokerError, match="call gather after"):
        loader.gather([])
    ids = torch.cat(list(loader))
    for wrong, message in [
        (ids[1:], r"rank 1: values has \d entries, but the last pass delivered"),
        ({"id": ids[1:]}, r"rank 1: values\['id'\] has"),
        (ids.sum(), "rank 1: .*a row per sample"),
        ([(n for n in ()) for _ in ids], "rank 1: .*pickle"),
        (ids.tolist(), "different types"),
        (ids[:, None], "shapes"),
    ]:
        with pytest.raises(StokerError, match=message):
            loader.gather(wrong if rank == 1 else ids)
    assert loader.gather(ids).tolist() == list(range(12))


def check_torchs_own_engine_is_gathered_too(rank, world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_DISABLE", "1")
        assert gathered(sharded(range(11))) == list(range(11))


def check_a_mix(rank, world):
    parts = [range(5), range(100, 112), range(200, 201)]
    assert gathered(sharded(Mix(parts))) == [n for part in parts for n in part]
    assert gathered(sharded(Mix(parts, batch_sizes=[2, 3, 4]))) == [n for p in parts for n in p]
    loader = sharded(Mix(parts, batch_sizes=[2, 3, 4], with_source=True), shuffle=True, **WORKERS)
    steps = list(loader)
    assert len({str(sources) for sources in from_all([s.tolist() for _, s in steps])}) == 1
    assert sorted(loader.gather(kit.flat(x for x, _ in steps))) == [n for p in parts for n in p]
    counts = Counter(n // 100 for n in gathered(sharded(Mix(parts, [1, 2, 1], length=28))))
    assert counts == {0: 7, 1: 14, 2: 7}


def check_a_zip(rank, world):
    with pytest.warns(StokerWarning, match="'whole' of this Zip is not sharded"):
        iter(Zip({"fine": sharded(range(9)), "whole": DataLoader(range(9))}))
    long, short = sharded(range(50), 1), sharded(range(11), 1)
    steps = list(Zip([long, short]))
    assert short.gather(kit.flat(b for _, b in steps)) == list(range(11))
    assert long.gather(kit.flat(a for a, _ in steps)) == list(range(12))


def check_every_rank_resumes_from_rank_zeros_state(rank, world):
    torch.manual_seed(0)
    loader = sharded(kit.Noisy(41), 2, True, **WORKERS)
    loader.sampler.set_epoch(3)
    batches = iter(loader)
    kit.take(batches, 2)
    state, rest = from_all(loader.state_dict())[0], kit.take(batches, None)
    loader = sharded(kit.Noisy(41), 2, True, **WORKERS)
    loader.load_state_dict(state)
    assert kit.take(loader, None) == rest
    ids = loader.gather([n for batch in rest for n in batch[0]])
    assert ids == torch.randperm(41, generator=kit.seeded(3)).tolist()[4 * world :]


def check_a_distributed_checkpoint(rank, world):
    def stream():
        return DataLoader(kit.SavingStream(20 + rank, True), 2, **WORKERS)

    def zipped():
        return Zip([sharded(range(6), 1, True), sharded(range(30), 2, True)], mode="cycle")

    for make, key in [
        (lambda: sharded(kit.Noisy(41), 2, True, **WORKERS), "loader"),
        (lambda: DataLoader(range(20), 2, True), "loader"),
        (zipped, "loader"),
        (stream, "loader"),
        (stream, f"loader {rank}"),
    ]:
        with tempfile.TemporaryDirectory() as own:
            folder = from_all(own)[0]
            torch.manual_seed(rank)
            kit.take(batches := iter(loader := make()), 3)
            dcp.save({key: loader}, checkpoint_id=folder)
            state, rest = loader.state_dict(), kit.take(batches, None)
            dcp.load({key: (loader := make())}, checkpoint_id=folder)
            assert kit.take(loader, None) == rest
    with pytest.raises(StokerError, match="specific to rank"):
        loader.load_state_dict(from_all(state)[rank - 1])


def check_a_distributed_checkpoint_from_fewer_ranks(rank, world):
    with tempfile.TemporaryDirectory() as own, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "is_initialized", lambda: False)
            patch.delenv("RANK", raising=False)
            alone = DataLoader(range(30), 3, sampler=DistributedSampler(range(30), 1, 0))
            seen = kit.flat(kit.take(alone, 2))
            dcp.save({"loader": alone}, checkpoint_id=own)
        dcp.load({"loader": (loader := sharded(range(30), 3, True))}, checkpoint_id=own)
        assert sorted(seen + gathered(loader)) == list(range(30))


def run(rank=None, world=None, store=None):
    place = {"init_method": f"file://{store}", "rank": rank, "world_size": world} if store else {}
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120), **place)
    warnings.simplefilter("error", StokerWarning)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(dist.get_rank(), dist.get_world_size())
    dist.barrier()
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    run()
