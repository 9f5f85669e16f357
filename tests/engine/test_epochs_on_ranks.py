"""Which epoch a pass belongs to: in one process, and on real gloo ranks that read alone too."""

import contextlib
import copy
import gc
import itertools
import random
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from stream_kit import joined, on_ranks, saved, step, stream
from torch.utils.data import BatchSampler, ChainDataset, DistributedSampler

import stoker
from stoker._engine.turns import ballot

COUNT = 96


def flat(loader, steps=None, together=False):
    seen = []
    for batch in itertools.islice(loader, steps):
        seen += batch.tolist()
        if together:
            step()
    return seen


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def torchs(epoch, world=2, rank=0):
    sampler = DistributedSampler(range(COUNT), world, rank)
    sampler.set_epoch(epoch)
    return list(sampler)


def sampled(*ranks, **options):
    sampler = DistributedSampler(range(COUNT), *ranks)
    return stoker.DataLoader(range(COUNT), 4, sampler=sampler, **options)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_a_sampler_moves_on_with_no_process_group(options):
    with sampled(2, 0, **options) as loader:
        flat(loader, 3)  # Another rank, which cannot be asked, may not have looked.
        assert [flat(loader) for _ in range(3)] == [torchs(epoch) for epoch in range(3)]


def test_it_moves_on_inside_a_batch_sampler_and_from_loader_to_loader():
    sampler = DistributedSampler(range(COUNT), 2, 0)

    def make():
        return stoker.DataLoader(range(COUNT), batch_sampler=BatchSampler(sampler, 4, False))

    assert [flat(make()) for _ in range(2)] == [torchs(0), torchs(1)]
    pairs = [(a.tolist(), b.tolist()) for a, b in zip(make(), make(), strict=True)]
    assert joined(a for a, _ in pairs) == joined(b for _, b in pairs) == torchs(2)
    sampler = copy.deepcopy(sampler)
    assert [flat(make()) for _ in range(2)] == [torchs(2), torchs(3)]


@pytest.mark.filterwarnings("ignore:.*set_epoch")
@pytest.mark.parametrize("calls", [[0, 0, 0], [0, None, None], [None, 0, None], [4, None, 2]])
def test_a_script_that_calls_set_epoch_gets_torchs_order(calls):
    loader, epoch = sampled(2, 0), 0
    for call in calls:
        if call is not None:
            loader.sampler.set_epoch(epoch := call)
        assert flat(loader) == torchs(epoch)


def test_other_samplers_and_passes_keep_torchs_order():
    class Own(DistributedSampler):
        def __iter__(self):
            return super().__iter__()

    own = stoker.DataLoader(range(COUNT), 4, sampler=Own(range(COUNT), 2, 0))
    assert flat(own) == flat(own) == torchs(0)
    loader = sampled(2, 0)
    with torch.no_grad():
        assert flat(loader) == flat(loader) == torchs(0)
    assert flat(loader) == torchs(0)
    loader.sampler.epoch = 7
    assert flat(loader) == torchs(7)


@pytest.mark.parametrize("options", [{"repair": False}, {"seeding": "worker"}], ids=str)
def test_with_no_repairs_the_order_stays_and_there_is_a_warning(options):
    loader = sampled(2, 0, **options)
    with pytest.warns(stoker.StokerWarning, match="set_epoch"):
        assert flat(loader) == flat(loader) == torchs(0)


@pytest.mark.parametrize(("epochs", "steps"), [*itertools.product((0, 1, 2), (0, 1, 5, 12))])
def test_a_checkpoint_resumes_the_moved_order(epochs, steps):
    loader = sampled(2, 0)
    seen = joined(flat(loader) for _ in range(epochs))
    seen += flat(loader, steps) if steps else []
    state = saved(loader.state_dict())
    for resumed in (sampled(2, 0), loader):
        resumed.load_state_dict(state)
        rest = joined(flat(resumed) for _ in range(4 - epochs - (steps == 12)))
        assert seen + rest == joined(torchs(epoch) for epoch in range(4))


def test_a_zip_moves_its_samplers_on_once_an_epoch():
    short = stoker.DataLoader(range(COUNT), 16, sampler=DistributedSampler(range(COUNT), 2, 0))
    zipped = stoker.Zip([sampled(2, 0), short], mode="cycle")
    for epoch in range(3):
        long, cycled = map(flat, zip(*zipped, strict=True))
        assert (long, cycled) == (torchs(epoch), torchs(epoch) * 4)


def weighted():
    return stoker.Mix([range(1000), range(1000, 1400)], [1, 1], length=COUNT)


def shuffled():
    return stream([8] * 12, shuffle_buffer=5)


def make(kind, folder, **options):
    if kind == "sampler":
        return sampled(**options)
    if kind == "buckets":
        buckets = stoker.Buckets([5] * COUNT, 20)
        return stoker.DataLoader(range(COUNT), batch_sampler=buckets, **options)
    if kind == "pack":
        pack = stoker.Packed(folder)
        return stoker.DataLoader(pack, 4, sampler=pack.shard_sampler(), **options)
    if kind == "mix":
        sampler = DistributedSampler(mix := weighted(), shuffle=False)
        return stoker.DataLoader(mix, 4, sampler=sampler, **options)
    if kind == "streams":
        sources = [stream([50] * 6, first, shuffle_buffer=5) for first in (0, 10)]
        return stoker.DataLoader(stoker.Mix(sources, length=COUNT), 4, **options)
    dataset = shuffled() if kind == "stream" else ChainDataset([shuffled()])
    return stoker.DataLoader(dataset, 4, **options)


KINDS = "sampler", "stream", "buckets", "pack", "mix", "chain", "streams"


@pytest.fixture
def pack(tmp_path):
    stoker.pack(list(range(COUNT)), tmp_path / "pack", num_workers=0)
    return tmp_path / "pack"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_ranks_agree_whatever_one_of_them_reads_alone(seed, pack, monkeypatch):
    monkeypatch.setattr(ballot, "PATIENCE", 0.2)  # A wait that is too short only repeats an order.
    world, alone = 2 + seed % 2, stoker.DataLoader(weighted(), 4)
    mixes = [sorted(flat(alone)) for _ in range(8)]

    def job(rank, said):
        rng, plans = random.Random(seed), []
        for kind in KINDS:
            options = {"even_ranks": rng.choice([None, None, None, "stop", "repeat"])}
            if rng.random() < 0.3:
                options |= {"num_workers": 2, "multiprocessing_context": "fork"}
                options["persistent_workers"] = rng.random() < 0.5
            loader, epochs = make(kind, pack, **options), []
            for _ in range(4):
                who, look = rng.randrange(world), rng.choice([0, 1, 2, 5, None])
                waits, together, resumes = (rng.random() < share for share in (0.4, 0.6, 0.25))
                if options["even_ranks"]:  # There, the others must be on their way.
                    waits, together = False, True
                if resumes and epochs:
                    state, loader = saved(loader.state_dict()), make(kind, pack, **options)
                    loader.load_state_dict(state)
                elif rank == who and look != 0:
                    flat(loader, look)
                if waits:
                    dist.barrier()
                epochs.append((from_all(flat(loader, None, together)), together))
            loader.close()
            plans.append((kind, options, epochs))
        return plans, said()

    ranks = on_ranks(world, job)
    assert joined(said for _, said in ranks) == []
    for kind, options, epochs in ranks[0][0]:
        for shares, _ in epochs:
            samples = sorted(joined(shares))
            assert len(samples) == len(set(samples)) == COUNT, (kind, options)
            assert kind != "mix" or samples in mixes
        for (shares, together), (following, _) in itertools.pairwise(epochs):
            assert shares != following or not together, (kind, options)
            if kind == "streams" and together:  # Each source carries on from its place.
                assert not set(joined(shares)) & set(joined(following)), options


def test_a_sampler_gives_torchs_epochs_on_all_ranks(monkeypatch):
    def job(rank, said):
        loader, found = sampled(), []

        def epoch(together):
            found.append(own := flat(loader, None, together))
            assert loader.gather(own) == torchs(len(found) - 1, 1)

        if rank == 0:
            flat(loader)
        epoch(True)
        dist.monitored_barrier()  # After it, the ranks' counts of collectives differ.
        monkeypatch.setattr(ballot, "PATIENCE", 30)
        for _ in range(2):
            epoch(False)
        for _ in range(3):  # With no collective at all, and one rank behind.
            time.sleep(0.1 * rank)
            found.append(flat(loader))
        for number, batch in enumerate(loader):
            found += [[]] * (number == 0)
            found[-1] += batch.tolist()
            if rank == 1 and number == 3:
                flat(loader, 2)
            step()
        epoch(True)
        return found, said()

    for rank, (found, said) in enumerate(on_ranks(2, job)):
        assert (found, said) == ([torchs(epoch, 2, rank) for epoch in range(8)], [])


def test_a_rank_that_reads_on_alone_waits_once_and_its_state_fits_the_others(monkeypatch):
    def job(rank, said):
        loader, seconds = sampled(), []
        flat(loader, None, True)
        monkeypatch.setattr(ballot, "PATIENCE", 1)
        for _ in range(6 * (rank == 0)):
            started = time.monotonic()
            assert flat(loader) == torchs(1)
            seconds.append(time.monotonic() - started)
        dist.barrier()
        monkeypatch.setattr(ballot, "PATIENCE", 30)
        (resumed := sampled()).load_state_dict(saved(loader.state_dict()))
        return sum(one >= 1 for one in seconds), flat(resumed, None, True)

    (waits, first), (_, second) = on_ranks(2, job)
    assert 1 <= waits <= 2 and (first, second) == (torchs(1, 2, 0), torchs(1, 2, 1))


def test_ranks_that_step_in_different_epochs_all_raise(pack):
    def job(rank, said):
        for kind in ("sampler", "stream", "buckets", "pack"):
            loader = make(kind, pack)
            owner = {"stream": loader.dataset, "buckets": loader.batch_sampler}
            if rank == 1:
                owner.get(kind, loader.sampler).set_epoch(3)
            with pytest.raises(stoker.StokerError, match="are in different epochs"):
                flat(loader, None, True)
        (loader := sampled()).sampler.set_epoch(rank)  # torch's sampler is the script's affair.
        return flat(loader, None, True)

    assert on_ranks(2, job) == [torchs(0, 2, 0), torchs(1, 2, 1)]


def test_ranks_may_cycle_through_unequal_shares_and_resume():
    def job(rank, said):
        def cycle(loader, steps):
            return flat(itertools.chain.from_iterable(itertools.repeat(loader)), steps, True)

        def uneven():
            return stoker.DataLoader(stream([12, 24], shuffle_buffer=4), 4)

        cycle(loader := uneven(), 26)
        state = saved(loader.state_dict())
        (loader := uneven()).load_state_dict(state)
        return len(cycle(loader, 26))

    assert on_ranks(2, job) == [104, 104]


@pytest.mark.slow
def test_a_split_model_needs_the_data_parallel_ranks(pack):
    def job(rank, said):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for kind in ("stream", "buckets", "pack", "chain"):
            with pytest.raises(stoker.StokerError, match=r"model is split.*num_replicas="):
                iter(make(kind, pack))
        ranks = {"rank": mesh["dp"].get_local_rank(), "num_replicas": 2}
        loader = stoker.DataLoader(stream([8] * 12, shuffle_buffer=5, **ranks), 4)
        epochs = []
        if rank == 3:
            flat(loader, 2)
        for _ in range(2):
            epochs.append([])
            for batch in loader:
                epochs[-1] += batch.tolist()
                dist.all_reduce(torch.ones(1), group=mesh["tp"].get_group())
                dist.all_reduce(torch.ones(1), group=mesh["dp"].get_group())
        return epochs, loader.gather(epochs[-1]), said()

    epochs, gathered, said = zip(*on_ranks(4, job), strict=True)
    assert epochs[0] == epochs[1] and epochs[2] == epochs[3] and epochs[0][0] != epochs[0][1]
    assert [len(set(a + b)) for a, b in zip(epochs[0], epochs[2], strict=True)] == [COUNT] * 2
    assert sorted(gathered[0]) == sorted(epochs[0][1] + epochs[2][1]) and not joined(said)


def test_a_rank_that_validates_alone_gets_all_samples_or_an_error(monkeypatch):
    def job(rank, said):
        dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
        whole, counts = stoker.DataLoader(stream([8] * 4, rank=0, num_replicas=1), 4), []
        with torch.no_grad():
            for _ in range(2):
                counts.append(len(flat(stoker.DataLoader(stream([8] * 6), 4))))
                counts.append(len(flat(whole)) if rank == 0 else 0)
                dist.barrier()
            monkeypatch.setattr(ballot, "PATIENCE", 0.2)
            if rank == 0:
                flat(stoker.DataLoader(stream([8] * 4), 4))
            dist.barrier()
            if rank == 0:
                with pytest.raises(stoker.StokerError, match=r"alone validates.*num_replicas=1"):
                    flat(stoker.DataLoader(stream([8] * 4), 4))
        return counts, said()

    assert on_ranks(2, job) == [([24, 32] * 2, []), ([24, 0] * 2, [])]


LOOKS = "first step", "after iter", "mid-epoch", "twice", "whole", "kept", "kept and asked"


def looked_at(loader, look, looks, steps=None):
    """Three epochs, the state after the fifth step of the second, and the state after them all."""
    epochs, kept = [], None
    if look.startswith("kept"):
        kept = iter(loader) if looks else iter(range(9))
        next(kept)
        if dist.is_initialized():
            step()  # As in DDP's constructor.
            next(kept)
    for epoch in range(3):
        batches, seen = iter(loader), []
        if looks and look == "after iter":
            flat(loader, 1)
        for number, batch in enumerate(itertools.islice(batches, steps)):
            seen += batch.tolist()
            if dist.is_initialized():
                step()
            if looks and (look, number) in (("first step", 0), ("mid-epoch", 4), ("twice", 3)):
                flat(loader, 1)
                if look == "twice":
                    flat(loader, 3)
            if looks and (look, number) == ("whole", 3):
                with torch.no_grad():
                    flat(loader)
            if looks and (look, number) == ("kept and asked", 0):
                next(kept)
            if (epoch, number) == (1, 4):
                midway = saved(loader.state_dict())
        epochs.append(seen)
    if looks and dist.is_initialized() and steps is loader.even_ranks is None:
        flat(loader, 1)
    return epochs, midway, saved(loader.state_dict())


def check_looks_change_nothing(kind, folder, looks, plans):
    def run(look, looks, steps, options):
        epochs, *states = looked_at(make(kind, folder, **options), look, looks, steps)
        for state in states:
            (loader := make(kind, folder, **options)).load_state_dict(state)
            epochs.append(flat(loader, None, dist.is_initialized()))
        return epochs

    for look, steps, options in plans:
        expected = run("", False, steps, options)
        assert expected[0] != expected[1] != expected[2]
        assert run(look, looks, steps, options) == expected, (kind, look, steps, options)


@pytest.mark.parametrize("kind", ["stream", "buckets", "streams"])
def test_a_look_changes_neither_the_epochs_nor_a_state(kind):
    check_looks_change_nothing(kind, None, True, [(look, None, {}) for look in LOOKS])


@pytest.mark.parametrize("kind", ["sampler", "stream", "streams"])
@pytest.mark.slow
def test_nor_does_a_look_by_one_rank(kind, monkeypatch):
    monkeypatch.setattr(ballot, "PATIENCE", 1)

    def job(rank, said):
        plans = [(look, None, {}) for look in LOOKS]
        plans += [("first step", 6, {}), ("kept", 6, {})]
        plans += [(look, None, {"even_ranks": "stop"}) for look in ("first step", "twice", "whole")]
        check_looks_change_nothing(kind, None, rank == 0, plans)
        return said()

    assert on_ranks(2, job) == [[], []]


@pytest.mark.parametrize("kind", ["stream", "buckets", "streams", "mix"])
def test_a_new_loader_goes_on_where_the_last_one_stopped(kind):
    def first():
        return stoker.DataLoader(weighted(), 4) if kind == "mix" else make(kind, None)

    def again(model):
        if kind == "buckets":
            return stoker.DataLoader(model.dataset, batch_sampler=model.batch_sampler)
        return stoker.DataLoader(model.dataset, 4)

    def job(rank=0, said=None):
        together, one, model = dist.is_initialized(), first(), first()
        expected = [flat(one, None, together) for _ in range(4)]
        assert [flat(again(model), None, together) for _ in range(3)] == expected[:3]
        (resumed := first()).load_state_dict(saved(again(model).state_dict()))
        assert flat(resumed, None, together) == expected[3]
        owner = weakref.ref(model.batch_sampler if kind == "buckets" else model.dataset)
        del model
        gc.collect()
        assert owner() is None

    job()
    if kind == "streams":
        on_ranks(2, job)


def test_a_rank_may_be_late_after_an_epoch_that_ends_in_a_collective(monkeypatch):
    monkeypatch.setattr(ballot, "PATIENCE", 0.05)

    def job(rank, said):
        loader, seen = make("streams", None), []
        for _ in range(3):
            seen += flat(loader)
            step()
            time.sleep(0.3 * rank)
        return seen

    assert len(set(joined(on_ranks(2, job)))) == 3 * COUNT


def test_validating_alone_is_found_with_gradients_on(monkeypatch):
    monkeypatch.setattr(ballot, "PATIENCE", 0.2)

    def job(rank, said):
        loader, validation = sampled(), make("stream", None)
        for expected in (
            contextlib.nullcontext(),
            pytest.raises(stoker.StokerError, match="alone"),
        ):
            flat(loader, None, True)
            if rank == 0:
                with expected:
                    flat(validation)
            dist.barrier()

    on_ranks(2, job)


def test_accelerate_moves_on_after_a_loop_that_breaks():
    accelerate = pytest.importorskip("accelerate.data_loader")
    alone = {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
    for kind in ("stream", "buckets", "streams"):
        loader = accelerate.prepare_data_loader(make(kind, None), **alone)
        look, epochs = flat(loader, 1), [flat(loader, 5) for _ in range(3)]
        assert look == epochs[0][:4] and len(set(map(tuple, epochs))) == 3
        assert kind != "streams" or len(set(joined(epochs))) == 60
        loader.set_epoch(0)
        assert flat(loader, 5) == epochs[0]
