"""Writes states of `Stream`, `Buckets` and Mixes of streams, with the batches that followed each.

`stream_states_833a11e.pt.xz` came from this script with that commit's `src` and `tests/kits` on
PYTHONPATH. The file stays as it is, and so do the loaders that it names.
"""

import io
import itertools
import lzma
import sys
from pathlib import Path

import torch
from stream_kit import on_ranks, step, stream

import stoker

LENGTHS = [3 + index * 7 % 11 for index in range(40)]


def sources():
    return {"a": stream([9, 7, 8, 6], shuffle_buffer=4), "b": stream([5] * 4, first=10)}


def batched(dataset, **options):
    return stoker.DataLoader(dataset, batch_size=3, **options)


KINDS = {
    "stream": lambda **way: batched(stream([9, 4, 7, 6, 8]), **way),
    "shuffled stream": lambda **way: batched(stream([9, 4, 7, 6, 8], shuffle_buffer=5), **way),
    "buckets": lambda **way: stoker.DataLoader(
        range(40), batch_sampler=stoker.Buckets(LENGTHS, 32, seed=2), **way
    ),
    "mix": lambda **way: batched(stoker.Mix(sources(), {"a": 3, "b": 2}), **way),
    "mix with a length": lambda **way: batched(
        stoker.Mix([*sources().values(), range(50_000, 50_012)], [1, 3, 1], length=60), **way
    ),
}
WAYS = {"no workers": {}, "workers": {"num_workers": 2}}


def batches_of(loader, count=None):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


def stops(kind, way):
    """Between the first two epochs, and after two batches of the second."""
    with KINDS[kind](**WAYS[way]) as loader:
        first = batches_of(loader)
        between, batches, before = loader.state_dict(), iter(loader), []
        for _ in range(2):
            before += batches_of(batches, 1)
            if torch.distributed.is_initialized():
                step()
        midway, rest = loader.state_dict(), batches_of(batches)
    return {
        "between": {"state": between, "before": first, "rest": before + rest},
        "midway": {"state": midway, "before": before, "rest": rest},
    }


if __name__ == "__main__":
    alone = {(kind, way): stops(kind, way) for kind in KINDS for way in WAYS}
    ranks = on_ranks(2, lambda rank, said: {kind: stops(kind, "no workers") for kind in KINDS})
    torch.save({"alone": alone, "ranks": ranks}, file := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
