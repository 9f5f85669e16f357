"""For each finding, a job that has the fault and, with `faulty=False`, its healthy near twin.

A comment `# <- code` marks the line that the finding must name.
"""

import collections
import ctypes
import itertools
import multiprocessing
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, Dataset, DistributedSampler, IterableDataset

SECONDS = 1.5


def train(loader, step=0.0, seconds=SECONDS, batches=0):
    end = count = 0
    while True:
        for _ in loader:
            end = end or time.monotonic() + seconds  # However long the start took.
            time.sleep(step)
            count += 1
            if time.monotonic() > end and count >= batches:
                return


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: sum(range(500))  # <- slow-transform  # fmt: skip # noqa: E701


class Items(Dataset):
    def __init__(self, length=100_000, **settings):
        self.length = length
        vars(self).update(settings)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((4,), index)


class Caching(Items):
    def __getitem__(self, index):
        blob = np.ones(500_000, np.uint8)
        if len(self.cache) >= self.limit:
            self.cache.popitem(last=False)
        store = self.cache
        store[index] = blob  # <- kept-objects
        return index


def kept_objects(Loader, faulty, workers=1):
    data = Caching(cache=collections.OrderedDict(), limit=10**9 if faulty else 80)
    train(Loader(data, batch_size=4, num_workers=workers), 0.02, 0, batches=70)


def kept_objects_without_workers(Loader, faulty):
    kept_objects(Loader, faulty, workers=0)


class Pages(Items):
    def __getitem__(self, index):
        row = self.rows[index] if self.shares else dict(self.rows[index])
        row["page"] = np.ones(500_000, np.uint8)  # <- kept-objects
        return index


def kept_objects_in_rows(Loader, faulty):
    sets = [Pages(70, rows=[{"n": n} for n in range(70)], shares=faulty) for _ in range(4)]
    train(Loader(ConcatDataset(sets), 4, shuffle=True, num_workers=1), 0.02, 0, batches=65)


def kept_objects_in_the_loop(Loader, faulty):
    history = []
    for batch in Loader(Wide(80, width=500_000)):
        time.sleep(0.03)
        history.append(batch if faulty else batch.sum())  # <- kept-objects


class Wide(Items):
    def __getitem__(self, index):
        return torch.ones(self.width)


class Decoding(Items):
    def __getitem__(self, index):
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        frame = ctypes.memset(libc.malloc(500_000), 1, 500_000)  # <- native-leak
        if self.frees:
            libc.free(ctypes.c_void_p(frame))
        return int(self.mapped[index * 100_000 % len(self.mapped) :][:100_000].sum())


def native_leak(Loader, faulty):
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(60_000_000)
        data = Decoding(frees=not faulty, mapped=np.memmap(file.name, np.uint8, "r"))
        train(Loader(data, batch_size=4, num_workers=1), 0.02, 0, batches=70)


class Listed(Items):
    def __getitem__(self, index):
        return sum(len(name) for name in self.names[index % 32 :: 32])  # <- copy-on-write


def copy_on_write(Loader, faulty):
    names = [f"{n:0400}" for n in range(250_000)]
    data = Listed(40, names=names if faulty else np.array(names, dtype="S"))
    train(Loader(data, num_workers=1, persistent_workers=True), 0.15, 2.5)


def copy_on_write_in_an_array(Loader, faulty):
    names = np.array([f"{n:0400}" for n in range(250_000)], dtype=object if faulty else "S")
    train(Loader(Listed(40, names=names), num_workers=1, persistent_workers=True), 0.15, 2.5)


def many_loaders_per_step(Loader, faulty):
    iterators = [iter(Loader(Items(), num_workers=1)) for _ in range(5)]  # <- many-loaders-per-step
    for step in range(10):
        _ = [next(one) for one in (iterators if faulty else [iterators[step % 5]])]
        time.sleep(0.25)


class OneDisk(Items):
    def __getitem__(self, index):
        with self.lock:
            time.sleep(self.seconds)
        return index


def shared_bottleneck(Loader, faulty):
    data = OneDisk(lock=multiprocessing.get_context("fork").Lock(), seconds=0.01)
    pair = [Loader(data, batch_size=4, num_workers=2) for _ in "ab"]  # <- shared-bottleneck
    for _ in itertools.islice(zip(*pair, strict=True), 25 if faulty else 12):
        time.sleep(0.005 if faulty else 0.4)


class Remote(Items):
    def __getitem__(self, index):
        time.sleep(self.latency)  # <- slow-storage
        return len(Path(__file__).read_bytes())


def slow_storage(Loader, faulty):
    data = Remote(latency=0.02 if faulty else 0.002)
    train(Loader(data, batch_size=2, num_workers=2), 0.002 if faulty else 0.1, 2.5)


class Uneven(Items):
    def __getitem__(self, index):
        time.sleep(self.latency * (index % 100 == 99))  # <- slow-storage
        return index


def slow_storage_now_and_then(Loader, faulty):
    train(Loader(Uneven(latency=0.3 if faulty else 0.001)), 0.001 if faulty else 0.02, 2.5)


class Augmented(Items):
    def __getitem__(self, index):
        burn(self.seconds)
        return torch.ones(64, 64).mul(index).sum()


def slow_transform(Loader, faulty):
    data = Augmented(seconds=0.003)
    train(Loader(data, batch_size=4 if faulty else 1, num_workers=1), 0.001 if faulty else 0.1, 2.5)


def pad_slowly(samples):
    return [sorted(range(60_000), key=str)[0] for _ in samples]  # <- slow-transfer


def slow_transfer(Loader, faulty):
    loader = Loader(Items(), batch_size=2, num_workers=1, collate_fn=pad_slowly if faulty else len)
    train(loader, 0.001 if faulty else 0.05, 2.5)


def connect(worker):
    time.sleep(0.3)


def slow_start(Loader, faulty):
    settings = {"num_workers": 1, "worker_init_fn": connect, "persistent_workers": not faulty}
    train(Loader(Items(5), **settings), 0.1)  # <- slow-start


def oversubscribed(Loader, faulty):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    loader = Loader(Augmented(seconds=0.01), num_workers=5)  # <- oversubscribed
    train(loader, 0 if faulty else 0.2, 3 if faulty else 5)


class Sharded(Items):
    def __getitem__(self, index):
        time.sleep(self.latency)  # <- waiting-for-rank
        return index


def on_two_ranks(function):
    def run(rank, store):
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
        function(rank)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run, args=(n, f"{folder}/store")) for n in range(2)]
        for action in ("start", "join"):
            for rank in ranks:
                getattr(rank, action)()
        assert [rank.exitcode for rank in ranks] == [0, 0]


def waiting_for_rank(Loader, faulty):
    def run(rank):
        for _ in Loader(Sharded(25, latency=0.12 if faulty and rank else 0.001)):
            time.sleep(0.06)
            dist.all_reduce(torch.zeros(1))

    on_two_ranks(run)


def padded_evaluation(Loader, faulty):
    def run(rank):
        data = Items(9 if faulty else 10)
        sampler = DistributedSampler(data, shuffle=False)
        list(Loader(data, sampler=sampler))  # <- padded-evaluation
        list(Loader(Items(9), sampler=DistributedSampler(Items(9))))  # Training may repeat one.

    on_two_ranks(run)


class Locked(Items):
    def __init__(self, eager):
        super().__init__(4)
        self.guard = {"lock": threading.Lock() if eager else None}  # <- cannot-reach-worker


def cannot_reach_worker(Loader, faulty):
    list(Loader(Locked(faulty), num_workers=1, multiprocessing_context="spawn"))


class Hanging(Items):
    def __getitem__(self, index):
        if index == 1005:
            self.wait()
        return index

    def wait(self):
        time.sleep(self.seconds)  # <- stuck-worker


def stuck_worker(Loader, faulty):
    data = Hanging(seconds=100 if faulty else 1)
    list(Loader(data, batch_size=4, sampler=range(1000, 1016), num_workers=2))


class Jittered(Items):
    def __getitem__(self, index):
        return self.rng.random()  # <- repeated-randomness


def reseed(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.rng = np.random.default_rng(info.seed)


def repeated_randomness(Loader, faulty):
    data = Jittered(64, rng=np.random.default_rng(0))
    list(Loader(data, batch_size=4, num_workers=2, worker_init_fn=None if faulty else reseed))


class Noisy(Items):
    def __getitem__(self, index):
        return np.random.random()


def seed_alike(worker):  # <- repeated-randomness
    np.random.seed(0)


def seed_apart(worker):
    np.random.seed(torch.initial_seed() % 2**32)


def repeated_randomness_from_a_fixed_seed(Loader, faulty):
    loader = Loader(
        Noisy(64), 4, num_workers=2, worker_init_fn=seed_alike if faulty else seed_apart
    )
    list(loader), list(loader)


class Stream(IterableDataset):
    def __init__(self, sharded):
        self.sharded = sharded

    def __iter__(self):  # <- repeated-samples
        info = torch.utils.data.get_worker_info()
        return iter(range(info.id, 200, info.num_workers) if self.sharded else range(200))


def repeated_samples(Loader, faulty):
    list(Loader(Stream(sharded=not faulty), batch_size=8, num_workers=2))


def repeated_samples_without_set_epoch(Loader, faulty):
    sampler = DistributedSampler(Items(8), num_replicas=2, rank=0)
    loader = Loader(Items(8), sampler=sampler)
    for epoch in range(2):
        if not faulty:
            sampler.set_epoch(epoch)
        list(loader)  # <- repeated-samples


def repeated_samples_in_a_fixed_epoch(Loader, faulty):
    sampler = DistributedSampler(Items(8), num_replicas=2, rank=0)
    loader = Loader(Items(8), sampler=sampler)
    for epoch in range(2):
        sampler.set_epoch(0 if faulty else epoch)
        list(loader)  # <- repeated-samples
