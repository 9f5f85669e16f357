"""Shards for the tests of `Stream` and of mixed streams, and real gloo ranks to read them on."""

import datetime
import itertools
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import stoker


def read(shard):
    """A shard is (number, size), and sample `i` of it is 1000 * number + i."""
    number, size = shard
    yield from range(1000 * number, 1000 * number + size)


def stream(sizes, first=0, read=read, **options):
    return stoker.Stream(list(enumerate(sizes, first)), read, **options)


def everything(sizes, first=0):
    return [sample for shard in enumerate(sizes, first) for sample in read(shard)]


def joined(lists):
    return [item for items in lists for item in items]


def saved(state):
    """A state as it comes back from a checkpoint."""
    with tempfile.TemporaryFile() as file:
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, weights_only=True)


def on_ranks(world, function, seconds=90):
    """Each forked rank's `function(rank, warnings)`. `warnings()` lists stoker's so far."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=_rank, args=(folder, n, world, function)) for n in range(world)
        ]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(seconds)
        finally:
            for rank in ranks:
                rank.kill()
        results = [pickle.loads(Path(folder, str(n)).read_bytes()) for n in range(world)]
    assert not (errors := [error for _, error in results if error]), errors[0]
    return [value for value, _ in results]


def _rank(folder, rank, world, function):
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=40)
    address = f"file://{folder}/store"
    dist.init_process_group("gloo", address, rank=rank, world_size=world, timeout=patience)
    result = Path(folder, str(rank))
    result.write_bytes(pickle.dumps((None, f"rank {rank} did not finish")))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def said():
            return [str(one.message) for one in caught if one.category is stoker.StokerWarning]

        try:
            result.write_bytes(pickle.dumps((function(rank, said), None)))
            dist.barrier()
        except BaseException:
            if pickle.loads(result.read_bytes())[1]:
                result.write_bytes(pickle.dumps((None, traceback.format_exc())))
    os._exit(0)


def step():
    """What stands for DDP's backward pass."""
    dist.all_reduce(torch.ones(1))


def train_and_save(loader, ends):
    """A rank's samples and state after passes of these numbers of steps. None is a whole pass."""
    seen = []
    for end in ends:
        for batch in itertools.islice(batches := iter(loader), end):
            seen += batch.tolist()
            step()
    state = loader.state_dict()
    step()
    del batches
    return seen, state
