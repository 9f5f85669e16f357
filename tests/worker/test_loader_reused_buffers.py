"""Samples reach a collate function as they were loaded, also if the dataset reuses a buffer."""

import dataclasses

import numpy as np
import pytest
import torch
from loader_kit import Calls
from PIL import Image
from torch.utils.data import IterableDataset

import stoker


@dataclasses.dataclass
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
def test_a_reuse_that_begins_late_raises(load, workers):
    function, _ = KINDS["tensor"]
    dataset = Calls(lambda index: function(index) if index >= 16 else torch.ones(300_000) * index)
    values = []
    with pytest.raises(stoker.StokerError, match="reuses the same buffer"):
        for batch in load(dataset, num_workers=workers, collate_fn=torch.stack):
            values += batch[:, 0].tolist()
    assert values == list(range(16))
