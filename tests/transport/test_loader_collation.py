"""Batches have the types, layout and values that `default_collate` gives in the trainer."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from loader_kit import MB, Calls, assert_same, both_platforms, everywhere, identity, outcomes
from torch.utils.data import DataLoader as Stock
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64]


class Tagged(torch.Tensor):
    pass


class Row(list):
    pass


class Record(dict):
    pass


@dataclasses.dataclass
class Box:
    corners: torch.Tensor


def random_layout(rng, depth=0):
    """A function from an index to a sample of one random nested layout."""
    if depth < 3 and rng.random() < (0.9, 0.5, 0.3)[depth]:
        parts = [random_layout(rng, depth + 1) for _ in range(rng.choice([0, 1, 2, 2, 3, 4]))]
        mapping = rng.choice([dict, collections.OrderedDict, Record])
        wrap = rng.choice(
            [
                tuple,
                list,
                Row,
                lambda values: Pair(values, len(values)),
                lambda values: mapping(zip(["a", 1, ("c",), None], values, strict=False)),
            ]
        )
        return lambda index: wrap([part(index) for part in parts])
    dtype, array_dtype = rng.choice(DTYPES), rng.choice(["u1", "i4", "f2", "f8", "?"])
    shape = rng.choice([(), (1,), (0,), (3,), (2, 0, 3), (3, 5), (2, 3, 4), (70, 90)])

    def grid(index):
        return (np.arange(np.prod(shape, dtype=int)) + index).reshape(shape) % 7

    return rng.choice(
        [
            lambda index: torch.tensor(grid(index)).to(dtype),
            lambda index: (
                torch.tensor(grid(index)).to(dtype).permute(tuple(range(len(shape)))[::-1])
            ),
            lambda index: torch.tensor([index]).to(dtype).expand(4, 3),
            lambda index: torch.arange(100).to(dtype)[index::50],
            lambda index: np.asarray(grid(index), array_dtype),
            lambda index: np.asarray(grid(index), array_dtype).T,
            lambda index: np.dtype(array_dtype).type(index),
            lambda index: index,
            lambda index: index / 3,
            lambda index: index % 2 == 0,
            lambda index: "é" * index,
            lambda index: b"\0" * index,
        ]
    )


@both_platforms
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.many_cases
def test_random_layouts(load, seed):
    rng = random.Random(seed)
    layouts = [random_layout(rng) for _ in range(4)]
    dataset = Calls(lambda index: [layout(index) for layout in layouts], 23)
    options = {"batch_size": rng.choice([None, 1, 4, 7]), "num_workers": rng.choice([0, 1, 2, 2])}
    options["collate_fn"] = rng.choice([None, None, None, identity])
    expected = list(Stock(dataset, **options | {"num_workers": 0}))
    assert_same(list(load(dataset, **options)), expected)


@both_platforms
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.many_cases
def test_a_new_layout_in_every_batch(load, workers):
    layouts = [random_layout(random.Random(seed)) for seed in range(300)]
    dataset = Calls(lambda index: layouts[index // 3](index % 3), 900)
    assert_same(list(load(dataset, batch_size=3, num_workers=workers)), list(Stock(dataset, 3)))


@both_platforms
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.many_cases
def test_random_layouts_in_split_batches(load, seed):
    layouts = [random_layout(random.Random(10 * seed + n)) for n in range(10)]
    dataset = Calls(lambda i: [torch.full((MB,), float(i)), *(make(i) for make in layouts)], 11)
    assert_same(list(load(dataset, batch_size=5, num_workers=3)), list(Stock(dataset, 5)))


ODD_BATCHES = {
    "uint8 then int64": [torch.tensor([1], dtype=torch.uint8), torch.tensor([300])],
    "int then float tensor": [torch.tensor([1]), torch.tensor([2.5])],
    "float32 then float64 array": [np.ones(2, "f4"), np.full(2, 0.1)],
    "array then tensor": [np.ones(2), torch.ones(2)],
    "tensor then array": [torch.ones(2), np.ones(2)],
    "int then float": [1, 2.5],
    "float then int": [2.5, 1],
    "bool then int": [True, 2],
    "int then bool": [2, True],
    "int then numpy int": [2, np.int8(3)],
    "numpy scalars": [np.int8(3), np.float32(0.5)],
    "str then int": ["a", 1],
    "int then str": [1, "a"],
    "int then None": [1, None],
    "too big an int": [1, 2**63],
    "None": [None, None],
    "complex": [1j, 2j],
    "object": [Box(torch.ones(1))] * 2,
    "subclass": [torch.ones(2).as_subclass(Tagged)] * 2,
    "subclass second": [torch.ones(2), torch.ones(2).as_subclass(Tagged)],
    "conjugate view": [torch.tensor([1 + 2j]).conj()] * 2,
    "negative view": [torch.tensor([1 + 2j]).conj().imag] * 2,
    "channels last": [torch.rand(1, 3, 4, 5).to(memory_format=torch.channels_last)] * 2,
    "unequal shapes": [torch.ones(2), torch.ones(3)],
    "shapes that broadcast": [torch.ones(3), torch.ones(1)],
    "equal sizes, unequal shapes": [torch.ones(2, 3), torch.ones(3, 2)],
    "arrays that broadcast": [np.ones((2, 3)), np.ones(3)],
    "sparse": [torch.eye(2).to_sparse()] * 2,
    "string array": [np.array(["a"])] * 2,
    "object array": [np.array([None])] * 2,
    "date array": [np.array(["2020-01-01"], "M8[D]")] * 2,
    "negative strides": [np.arange(3)[::-1]] * 2,
    "foreign byte order": [np.arange(3, dtype=">i4")] * 2,
    "read-only array": [np.frombuffer(b"abcd", np.uint8)] * 2,
    "numpy string": [np.str_("a"), np.str_("b")],
    "extra key": [{"a": 1}, {"a": 2, "b": 3}],
    "missing key": [{"a": 1, "b": 3}, {"a": 2}],
    "keys in another order": [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
    "default dict": [collections.defaultdict(int, a=1)] * 2,
    "user dict": [collections.UserDict(a=1, b="x")] * 2,
    "unequal lengths": [[1, 2], [1, 2, 3]],
    "tuple then list": [(1, "a"), [2, "b"]],
    "list then tuple": [[1, "a"], (2, "b")],
    "range": [range(2), range(1, 3)],
    "deque": [collections.deque([1, 2])] * 2,
    "bytearray": [bytearray(b"ab")] * 2,
}


@pytest.mark.parametrize(
    ("workers", "padding"), [(0, 0), (2, 0), (2, 8 * MB)], ids=["no workers", "whole", "split"]
)
@pytest.mark.many_cases
def test_odd_batches_collate_or_fail_as_in_the_trainer(load, workers, padding):
    pad, batches = torch.zeros(padding, dtype=torch.uint8), list(ODD_BATCHES.values())
    dataset = Calls(lambda index: (pad, batches[index // 2][index % 2]), 2 * len(batches))
    loader = load(dataset, batch_size=2, num_workers=workers, collate_fn=default_collate)
    iterator = iter(loader)
    for name, samples in ODD_BATCHES.items():
        try:
            expected = default_collate([(0, sample) for sample in samples])[1]
        except Exception as error:
            with pytest.raises(type(error)):
                pytest.fail(f"{name} gave {next(iterator)[1]}")
        else:
            assert_same(next(iterator)[1], expected, name)
    assert outcomes(iterator) == []


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Box, torch.Tensor, np.ndarray, int, dict])
def test_entries_of_the_collate_map_are_honoured(load, monkeypatch, workers, kind):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, collate_fn_map: len(batch))
    values = [Box(torch.ones(1)), torch.ones(1), np.ones(1), 1, {"a": 1.0}]
    dataset = [values if kind is Box else values[1:]] * 6
    assert_same(list(load(dataset, num_workers=workers)), list(Stock(dataset, 4)))


@everywhere
@pytest.mark.many_cases
def test_whatever_a_custom_collate_returns_arrives(load):
    def collate(indices):
        ramp = torch.arange(40_000.0 * (indices[0] + 1))
        return {
            "ragged": [torch.full((index, 4), index) for index in indices],
            "box": Box(ramp[:4]),
            "views": (ramp[::2], ramp.view(4, -1).T, ramp[5]),
            "arrays": (ramp.numpy(), np.asfortranarray(np.eye(300)), np.array(["a", None])),
            "special": [torch.eye(3).to_sparse(), ramp.as_subclass(Tagged), (ramp * 1j).conj()],
            "leaf": [torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.ones(2))],
            "plain": (None, {1}, "text", bytes(100_000), torch.Size([2])),
        }

    for ours, theirs in zip(
        load(range(12), collate_fn=collate), Stock(range(12), 4, collate_fn=collate), strict=True
    ):
        assert_same(ours.pop("box").corners, theirs.pop("box").corners)
        assert_same(ours, theirs)
        assert ours["arrays"][0].flags.writeable


def test_one_tensor_returned_twice_is_one_tensor(load):
    def collate(indices):
        tokens = torch.tensor(indices)
        return {"input_ids": tokens, "labels": tokens}

    batch = next(iter(load(range(4), collate_fn=collate)))
    assert batch["input_ids"].data_ptr() == batch["labels"].data_ptr()


def test_a_view_travels_without_its_base(load):
    table = torch.zeros(8, MB)
    for batch in load(Calls(lambda index: table[index, :10], 8), collate_fn=identity):
        assert all(view.untyped_storage().nbytes() < 4096 for view in batch)


@both_platforms
def test_batches_that_grow_and_shrink(load):
    widths = [1, 5 * MB, 10, MB, 0, 6 * MB, 3000, 5 * MB]
    dataset = Calls(lambda index: torch.full((widths[index // 4],), index, dtype=torch.uint8))
    for ours, theirs in zip(load(dataset), Stock(dataset, 4), strict=True):
        assert_same(ours, theirs)


def test_without_workers_gradients_flow_through_a_batch(load):
    weights = torch.ones(8, 100_000, requires_grad=True)
    for batch in load(Calls(lambda index: 2 * weights[index], 8), num_workers=0):
        batch.sum().backward()
    assert weights.grad.unique().tolist() == [2]
