"""Samples reach a collate function as they were loaded, also if the dataset reuses a buffer."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch
from loader_kit import Calls
from PIL import Image
from torch.utils.data import IterableDataset

import stoker
from stoker._worker import reused_buffers


@dataclasses.dataclass(slots=True)
class Record:
    value: int = 0


def refill(buffer, write, read):
    def load(index):
        write(buffer, index)
        return buffer

    return load, read


def ring(index, rows=np.zeros((3, 2), int)):  # noqa: B008
    rows[index % 3] = index
    return rows[index % 3]


KINDS = {
    "tensor": refill(torch.zeros(300_000), torch.Tensor.fill_, lambda one: int(one[-1])),
    "array": refill(np.zeros(4), np.ndarray.fill, lambda one: int(one[0])),
    "dict": refill({}, lambda one, index: one.update(x=[index]), lambda one: one["x"][0]),
    "object": refill(Record(), Record.__init__, lambda one: one.value),
    "image": refill(
        Image.new("L", (4, 4)),
        lambda one, n: one.paste(n, (0, 0, 4, 4)),
        lambda one: one.tobytes()[0],
    ),
    "deque": refill(collections.deque(maxlen=1), collections.deque.append, lambda one: one[0]),
    "series": refill(pd.Series([0]), lambda one, index: one.update(pd.Series([index])), sum),
    "ring": (ring, lambda one: int(one[0])),
}


class Items(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return map(self.function, range(32))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Calls, Items])
def test_a_custom_collate_gets_the_right_samples(load, kind, workers, dataset):
    function, read = KINDS[kind]
    loader = load(dataset(function), num_workers=workers, collate_fn=lambda all: [*map(read, all)])
    assert [value for batch in loader for value in batch] == list(range(32))


def test_samples_that_do_not_change_are_handed_on_themselves(load):
    rows = [{"x": torch.zeros(2)} for _ in range(16)]
    samples = [one for batch in load(rows, num_workers=0, collate_fn=list) for one in batch]
    assert list(map(id, samples)) == list(map(id, rows))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_reuse_that_begins_late_raises(load, monkeypatch, workers):
    monkeypatch.setattr(reused_buffers, "_PAUSE_SECONDS", 0)
    function, _ = KINDS["tensor"]
    dataset = Calls(lambda index: function(index) if index >= 16 else torch.ones(300_000) * index)
    values = []
    with pytest.raises(stoker.StokerError, match="reuses the same buffer"):
        for batch in load(dataset, num_workers=workers, collate_fn=torch.stack):
            values += batch[:, 0].tolist()
    assert values == list(range(16))


class Handle:
    """Neither its end nor its pickling may be brought about."""

    def __init__(self, log):
        self.log, self.values = log, np.zeros(2)

    def __del__(self):
        self.log.append("closed")

    def __getstate__(self):
        self.log.append("pickled")


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_sample_only_refers_to_is_left_as_it_is(load, workers):
    words = {}

    def sample(index):
        words[index] = -index
        return {"words": words, "index": index, "handle": Handle([])}

    def collate(samples):
        return [(samples[0]["words"][one["index"]], one["handle"].log[:]) for one in samples]

    loader = load(Calls(sample), num_workers=workers, collate_fn=collate)
    assert [row for batch in loader for row in batch] == [(-index, []) for index in range(32)]


def test_a_row_that_is_changed_in_place_and_drawn_twice_is_no_reuse(load):
    rows = [{"visits": 0} for _ in range(12)]

    def visit(index):
        rows[index]["visits"] += 1
        return rows[index]

    order = [*range(8), 8, 9, 8, 10]
    assert len(list(load(Calls(visit), num_workers=0, sampler=order, collate_fn=list))) == 3
