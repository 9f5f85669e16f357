"""Streams on real gloo ranks: the guards, `even_ranks`, and resuming on other ranks."""

import itertools
import multiprocessing
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from loader_kit import Tally, wait_until
from stream_kit import everything, joined, on_ranks, read, saved, step, stream
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

import stoker


def loader_of(dataset, workers=2, **options):
    context = "fork" if workers else None
    options = {"batch_size": 4, "multiprocessing_context": context} | options
    return stoker.DataLoader(dataset, num_workers=workers, **options)


def train(loader, steps=None):
    seen = []
    for batch in itertools.islice(loader, steps):
        seen.append(batch.tolist())
        step()
    return seen


class ByWorker(IterableDataset):
    def __init__(self, start, stop):
        self.range = range(start, stop)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.range[info.id :: info.num_workers] if info else self.range)


@pytest.mark.slow
def test_ranks_with_the_same_samples_are_warned_and_others_are_not():
    def job(rank, said):
        def warned(dataset, **options):
            before = len(said())
            torch.manual_seed(0)
            train(loader_of(dataset, **options))
            dist.barrier()
            return said()[before:]

        found = {
            "stream": warned(ByWorker(0, 300)),
            "short stream": warned(ByWorker(0, 40), workers=0, batch_size=5),
            "sampler": warned(range(90), shuffle=True),
            "source": warned(
                stoker.Mix({"own": ByWorker(0, 999), "s": stream([999], 1)}, length=800)
            ),
        }
        alone = DistributedSampler(range(90), 1, 0)
        quiet = warned(ByWorker(300 * rank, 300 * rank + 300), batch_size=6)
        quiet += warned(list(range(90 * rank, 90 * rank + 90)), shuffle=True)
        quiet += warned(range(90), sampler=alone, batch_size=7) + warned(range(90), batch_size=8)
        with torch.no_grad():
            quiet += warned(ByWorker(0, 300), batch_size=9)
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        quiet += warned(ByWorker(0, 300), batch_size=10)
        return found, quiet, mesh.ndim

    (first, quiet, _), (second, more, _) = on_ranks(2, job)
    assert quiet + more == []
    fixes = {"sampler": "DistributedSampler", "source": "source 'own'"}
    for name in first:
        texts = first[name] + second[name]
        assert texts, name
        assert all("same samples" in t and fixes.get(name, "stoker.Stream") in t for t in texts)


def test_a_rank_that_ends_early_is_named_while_the_other_is_in_a_collective(tmp_path):
    def hang(rank, said):
        batches = iter(loader_of(ByWorker(100 * rank, 100 * rank + 40 + 40 * rank)))
        for _ in itertools.islice(batches, 10):
            step()
        if next(batches, None) is None:
            wait_until((tmp_path / "said").exists)
        else:
            dist.all_reduce(torch.ones(1), async_op=True)
            wait_until(said)
            (tmp_path / "said").touch()
        if rank == 0:
            step()
        return said()

    _, (text,) = on_ranks(2, hang)
    assert "rank 0 ended after 10 batches" in text
    assert "even_ranks" in text


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_even_ranks(workers):
    def job(rank, said):
        results = {}
        sized = list(range(100 * rank, 100 * rank + 21 + 20 * rank))
        for mode in ("stop", "repeat"):
            for name, dataset in (("stream", stream([40, 24, 56, 16])), ("sized", sized)):
                options = {"even_ranks": mode, "persistent_workers": workers > 0 and mode == "stop"}
                with loader_of(dataset, workers, **options) as loader:
                    first, second = train(loader), train(loader)
                    gathered, stats = loader.gather(joined(second)), loader.stats()
                assert first == second
                results[mode, name] = first, gathered, stats.dropped // 2, stats.repeated // 2
        return results, said()

    ranks = on_ranks(3, job)
    assert [said for _, said in ranks] == [[], [], []]
    whole = {"stream": everything([40, 24, 56, 16])}
    whole["sized"] = [n for r in range(3) for n in range(100 * r, 100 * r + 21 + 20 * r)]
    for mode, name in ranks[0][0]:
        batches, gathered, dropped, repeated = zip(
            *(one[mode, name] for one, _ in ranks), strict=True
        )
        samples = [n for own in batches for batch in own for n in batch]
        steps = {("stop", "stream"): 6, ("stop", "sized"): 6, ("repeat", "stream"): 18}
        assert {len(own) for own in batches} == {steps.get((mode, name), 16)}
        assert len(samples) + sum(dropped) - sum(repeated) == len(whole[name])
        if name == "stream":
            assert sorted(gathered[0]) == (sorted(samples) if mode == "stop" else whole[name])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.many_cases
def test_stopped_at_random_with_killed_workers_and_resumed_on_other_ranks(seed, tmp_path):
    rng, sizes, seen, state = random.Random(seed), [24] * 13, [], {}
    tally = Tally(tmp_path / "opened")

    def logged(shard):
        tally.add(shard[0])
        return read(shard)

    def job(rank, said):
        dataset = stream(sizes, read=logged, shuffle_buffer=seed % 2 * 6)
        loader = loader_of(dataset, workers, even_ranks="repeat")
        loader.load_state_dict(state)
        own, batches = [], iter(loader)
        for number, batch in enumerate(itertools.islice(batches, steps)):
            own += batch.tolist()
            if number == 2 and workers and rank == 0:
                os.kill(batches._workers[0].pid, signal.SIGKILL)
            step()
        return own[: len(own) - loader.stats().repeated], saved(loader.state_dict())

    for world, steps in ((2, rng.randint(1, 9)), (3, rng.randint(1, 6)), (1 + seed % 2, None)):
        workers = rng.randint(0, 2)
        finished = {n for n in range(13) if set(read((n, 24))) <= set(seen)}
        tally.path.write_text("")
        ranks = on_ranks(world, job)
        seen, state = seen + [n for own, _ in ranks for n in own], ranks[0][1]
        assert steps is None or not finished.intersection(tally.numbers())
    assert sorted(seen) == everything(sizes)


def test_a_state_from_among_the_repeats_resumes_them():
    def job(rank, said):
        loaders = [loader_of(stream([8, 40]), 0, even_ranks="repeat") for _ in range(2)]
        head = train(batches := iter(loaders[0]), 6)
        loaders[1].load_state_dict(saved(loaders[0].state_dict()))
        del batches
        return head + train(loaders[1]), len(train(loaders[1]))

    (short, again), (long, _) = on_ranks(2, job)
    assert (len(short), again) == (10, 10)
    assert joined(long) == everything([40], 1)


def test_a_rank_that_never_comes_is_reported():
    def job(rank, said):
        if rank:
            return time.sleep(1)
        with pytest.raises(stoker.StokerError, match="has not begun this pass"):
            next(iter(loader_of(range(9), even_ranks="stop", timeout=2)))
        return None

    on_ranks(2, job)


def test_even_ranks_tells_loaders_apart_wherever_they_were_made(monkeypatch):
    monkeypatch.setattr("stoker._engine.settings.run_options", lambda: {"even_ranks": "stop"})

    def job(rank, said):
        def make(count):
            return loader_of(stream([count + 8 * n for n in range(2)]), 0, even_ranks="stop")

        outer, inner, steps = make(80), make(8), []
        for _ in outer:
            step()
            steps.append(len(list(inner)))
            time.sleep(0.005 * rank)
        here = loader_of(range(8), 0, even_ranks="repeat")
        there = loader_of(range(20, 40), 0, even_ranks="repeat")
        steps.append(len(train(there if rank else here)))
        stoker.install()
        flagged, alone = (torch.utils.data.DataLoader(range(n + 4 * rank), 4) for n in (20, 8))
        for _ in range(2):
            steps.append(len(train(flagged)))
            with torch.no_grad():
                assert rank or len(list(alone)) == 2
            dist.barrier()
        return steps, said()

    assert on_ranks(2, job) == [([2] * 20 + [5] * 3, [])] * 2


def test_even_ranks_outlives_looks_and_names_a_rank_that_broke_off(monkeypatch):
    def job(rank, said):
        loader = loader_of(range(100 * rank, 100 * rank + 40 + 8 * rank), 0, even_ranks="stop")
        for _ in itertools.islice(loader, 5):
            time.sleep(0.02 * rank)
        steps = len(train(loader))
        monkeypatch.setenv("STOKER_STALL_SECONDS", "1")
        if rank == 0:
            next(iter(loader))
        else:
            with pytest.raises(stoker.StokerError, match=r"rank 0\. That rank broke off"):
                list(loader)
        return steps

    assert on_ranks(2, job) == [10, 10]


def test_even_ranks_with_no_store_as_under_mpi(monkeypatch):
    monkeypatch.setattr("stoker._checkpoint.rank_store.default_store", dist.Store)

    def job(rank, said):
        loaders = [loader_of(stream([8, 20]), 0, even_ranks=mode) for mode in ("stop", "repeat")]
        return [len(train(loader)) for loader in loaders * 2], bool(loaders[0].state_dict())

    assert on_ranks(2, job) == [([2, 5, 2, 5], True)] * 2


@pytest.mark.parametrize("idle", [None, 1])
def test_a_restarted_job_reads_nothing_that_the_failed_one_left_in_the_store(idle, monkeypatch):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    steps = torch.zeros(3, 2).share_memory_()

    def start(rank, attempt):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(attempt * rank)  # Each node has its own.
        store = dist.TCPStore("127.0.0.1", server.port)
        monkeypatch.setattr("stoker._checkpoint.rank_store.default_store", lambda: store)
        own = dist.PrefixStore(str(attempt), store)
        dist.init_process_group("gloo", store=own, rank=rank, world_size=2)
        time.sleep(0.2 * (rank == attempt % 2))
        is_cut_short = idle is not None and attempt == 0
        loader = loader_of(range(40 - 12 * attempt + 4 * rank), 0, even_ranks="repeat")
        for _ in range(0 if is_cut_short else 3):
            steps[attempt, rank] += len(train(loader))
        if is_cut_short and rank != idle:
            next(iter(loader))
        dist.barrier()
        os._exit(0)

    for attempt in range(3):
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=start, args=(rank, attempt)) for rank in range(2)]
        for act in ("start", "join", "kill"):
            for one in ranks:
                getattr(one, act)(*[30] * (act == "join"))
    assert steps.tolist() == [[33 * (idle is None)] * 2, [24] * 2, [15] * 2]


def test_a_file_store_does_not_grow_with_the_steps_and_leaves_nothing(tmp_path):
    sizes = torch.zeros(2).share_memory_()

    def start(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        loader = loader_of(stream([900] * 2, shuffle_buffer=200), 0, even_ranks="stop")
        for number, _ in enumerate(loader):
            step()
            if number in (20, 220) and rank == 0:
                files = [file for file in tmp_path.rglob("*") if "~" not in file.name]
                sizes[number // 200] = sum(file.stat().st_size for file in files)
        dist.barrier()

    torch.multiprocessing.start_processes(start, nprocs=2, start_method="fork")
    assert 0 < sizes[1] < 1.2 * sizes[0]
    assert not list(tmp_path.glob("store.*"))


def test_a_loader_outlives_its_process_group(tmp_path):
    orders = torch.zeros(2, 2, 20).share_memory_()

    def start(rank):
        sampler = DistributedSampler(range(40), 2, rank)
        loader = loader_of(range(40), 0, sampler=sampler, even_ranks="stop")
        for attempt in range(2):
            address = f"file://{tmp_path}/store-{attempt}"
            dist.init_process_group("gloo", address, rank=rank, world_size=2)
            orders[attempt, rank] = torch.tensor(joined(train(loader)))
            dist.barrier()
            dist.destroy_process_group()
        wait_until(lambda: not list(tmp_path.glob("store-?")))  # Nothing keeps the stores open.

    torch.multiprocessing.start_processes(start, nprocs=2, start_method="fork")
    assert [sorted(one.flatten().tolist()) for one in orders] == [list(range(40))] * 2
    assert not torch.equal(*orders)


def test_gather_drops_the_padding_of_buckets():
    def job(rank, said):
        loader = stoker.DataLoader(range(7), batch_sampler=stoker.Buckets([9] * 7, 9))
        return loader.gather(joined(train(loader))), said()

    for gathered, said in on_ranks(2, job):
        assert (sorted(gathered), said) == (list(range(7)), [])


class Sized(ByWorker):
    def __len__(self):
        return len(self.range)


def test_a_sized_stream_that_falls_short_of_its_length(load, reports):
    assert len(list(load(Sized(0, 16), drop_last=True))) == 4
    assert not reports.said()
    assert len(list(load(Sized(0, 12), drop_last=True))) == 2
    reports.one_warning("2 batches, fewer than len.*3.*Each worker drops")
