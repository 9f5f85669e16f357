"""What a state holds, what it costs, and when it is refused."""

import json
import random
import time
from pathlib import Path

import many_kit as kit
import numpy as np
import pytest
import torch
from many_kit import Numbers
from torch.utils import data

from stoker import DataLoader, Mix, StokerError, StokerWarning, Zip
from stoker._util import plain_values

WORKERS = pytest.mark.parametrize("workers", [0, 2])


def stop(loader, count):
    """The state after `count` batches, and the batches that follow it."""
    batches = iter(loader)
    kit.take(batches, count)
    return kit.stored(loader.state_dict()), kit.take(batches, None)


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def sharded(epoch=None, **options):
    sampler = data.DistributedSampler(range(24), 2, 0)
    if epoch is not None:
        sampler.set_epoch(epoch)
    return DataLoader(range(24), 4, sampler=sampler, **options)


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_skipped_samples_are_not_loaded():
    state, rest = stop(DataLoader(Numbers(100), 4, True), 20)
    dataset = Numbers(100)
    assert kit.take(resumed(DataLoader(dataset, 4, True), state), None) == rest
    assert dataset.loaded == kit.flat(rest)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_the_order_survives_going_to_or_from_no_workers(before, after):
    state, rest = stop(DataLoader(range(50), 4, True, num_workers=before), 3)
    loader = resumed(DataLoader(range(50), 4, True, num_workers=after), state)
    assert kit.take(loader, None) == rest


def test_a_state_is_small_plain_and_fresh_and_starts_no_worker():
    loader = DataLoader(range(200_000), 1000, True, num_workers=1, generator=kit.seeded(0))
    assert not loader.state_dict()["midway"] and loader.stats().batches == 0
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    assert len(text := json.dumps(state)) < 12_000
    state["order"]["deals"].append("written by a framework")
    assert json.dumps(loader.state_dict()) == text


def test_a_loaded_state_is_the_state_until_a_batch_comes():
    state, rest = stop(DataLoader(range(20), 4, True), 2)
    loader = resumed(DataLoader(range(20), 4, True), state | {"a framework's key": 1})
    assert loader.state_dict() == state
    batches = iter(loader)
    assert loader.state_dict() == state
    assert kit.take(batches, None) == rest
    assert len(list(loader)) == len(list(resumed(resumed(loader, state), {}))) == 5


@pytest.mark.filterwarnings("ignore:.*is replayed from")
@WORKERS
@pytest.mark.parametrize("kind", [Numbers, kit.Stream, kit.SavingStream, kit.ReaderStream])
@pytest.mark.many_cases
def test_a_job_that_is_stopped_after_every_batch_still_gets_through(kind, workers):
    def make():
        return DataLoader(kind(12), 3, num_workers=workers)

    def ids(batch):
        return batch[0] if isinstance(batch[0], list) else batch

    torch.manual_seed(0)
    whole = kit.take(make(), None)
    torch.manual_seed(0)
    state, seen = {}, []
    for step in range(len(whole)):
        loader = resumed(make(), state)
        batches = iter(loader)
        if step % 2:
            batches = iter(loader := resumed(make(), loader.state_dict()))
        seen += kit.take(batches, 1)
        state = loader.state_dict()
    assert list(map(ids, seen)) == list(map(ids, whole))


@WORKERS
def test_the_samplers_epoch_is_held_whenever_set_epoch_is_called(workers):
    state, rest = stop(sharded(3), 1)
    loader = resumed(sharded(num_workers=workers), state)
    assert kit.take(loader, None) == rest and loader.sampler.epoch == 3
    for ended in (0, 3):
        loader = resumed(sharded(num_workers=workers), stop(sharded(ended), 3)[0])
        batches = iter(loader)
        loader.sampler.set_epoch(ended + 1)  # Lightning's order of calls.
        assert kit.take(batches, None) == kit.take(sharded(ended + 1), None)
    assert kit.take(resumed(sharded(), stop(sharded(3), 3)[0]), None) == kit.take(sharded(4), None)


@WORKERS
def test_after_a_break_at_the_last_batch_comes_the_next_epoch(workers):
    def make():
        return DataLoader(range(12), 4, True, generator=kit.seeded(0), num_workers=workers)

    kit.take(loader := make(), 3)
    state = loader.state_dict()
    assert not state["midway"]
    again = resumed(make(), state)
    iter(again)  # Lightning may make two iterators.
    assert kit.take(again, None) == kit.take(loader, None)


def test_batches_that_came_out_of_order_are_neither_lost_nor_repeated(tmp_path):
    class FirstIsLate(Numbers):
        def __getitem__(self, index):
            while not index and not (tmp_path / "gate").exists():
                time.sleep(0.01)
            return index

    loader = DataLoader(FirstIsLate(20), 2, num_workers=2, in_order=False)
    batches = iter(loader)
    seen, state = kit.flat(kit.take(batches, 3)), loader.state_dict()
    (tmp_path / "gate").touch()
    assert 0 not in seen
    rest = kit.flat(resumed(DataLoader(FirstIsLate(20), 2), state))
    assert sorted(seen + rest) == list(range(20))


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_a_sampler_or_stream_with_a_state_is_not_replayed():
    state, rest = stop(DataLoader(range(40), 4, sampler=kit.Bookmarked(40)), 7)
    loader = resumed(DataLoader(range(40), 4, sampler=kit.Bookmarked(40)), state)
    assert kit.take(loader, None) == rest and loader.sampler.pulls == 12
    loader = resumed(
        DataLoader(kit.SavingStream(40), 4), stop(DataLoader(kit.SavingStream(40), 4), 7)[0]
    )
    assert len(list(loader)) == 3 and loader.dataset.reads == 12


def test_a_state_that_is_dear_is_taken_seldom_and_still_exact():
    class Dear(kit.Bookmarked):
        taken = 0

        def state_dict(self):
            self.taken += 1
            until = time.thread_time() + 0.02
            while time.thread_time() < until:
                pass
            return super().state_dict()

    loader = DataLoader(range(400), 2, sampler=Dear(400))
    state, rest = stop(loader, 150)
    assert loader.sampler.taken < 50
    assert kit.take(resumed(DataLoader(range(400), 2, sampler=Dear(400)), state), None) == rest


def test_a_samplers_state_is_copied_before_the_sampler_changes_it():
    state = {"order": [3, 1], "rows": np.arange(2), "rng": random.Random(1), "at": torch.zeros(1)}
    copy = plain_values.copy_of(state)
    state["order"].pop(), state["rows"].fill(7), state["at"].add_(1)
    assert state["rng"].random() == copy.pop("rng").random()
    assert kit.listed(copy) == {"order": [3, 1], "rows": [0, 1], "at": [0]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(9), 2, sampler=kit.Shuffler(9)),
        lambda: DataLoader(kit.Stream(9), 2),
    ],
)
def test_a_replay_is_announced(make):
    state, rest = stop(make(), 2)
    with pytest.warns(StokerWarning, match=r"(Shuffler|Stream) has no state .* replayed"):
        assert kit.take(resumed(make(), state), None) == rest


@pytest.mark.filterwarnings("ignore:.*is replayed from")
def test_a_replay_that_gives_something_else_is_refused():
    class Unrepeatable(kit.Stream):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(self.length).tolist())

    for make in (
        lambda: DataLoader(Unrepeatable(10**5), 2),
        lambda: DataLoader(range(10**5), 2, sampler=Unrepeatable(10**5)),
    ):
        kit.take(loader := make(), 3)
        with pytest.raises(StokerError, match=r"other items|does not give the order"):
            next(iter(resumed(make(), loader.state_dict())))


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@WORKERS
def test_a_hugging_face_stream_comes_back_in_the_epoch_that_it_was_in(workers):
    datasets = pytest.importorskip("datasets", "2")

    def make():
        stream = datasets.Dataset.from_dict({"n": range(24)}).to_iterable_dataset(num_shards=6)
        return DataLoader(stream.map(dict), 3, num_workers=workers)

    (loader := make()).dataset.set_epoch(2)
    state, rest = stop(loader, 3)
    loader = resumed(make(), state)
    assert kit.take(loader, None) == rest
    assert len(list(loader)) == 8


def subset(seed):
    return DataLoader(data.random_split(range(99), [20, 79], kit.seeded(seed))[0], 4)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (DataLoader(range(20), 4), DataLoader(range(21), 4), "another dataset: its length is 20"),
        (DataLoader(range(20), 4), DataLoader(Numbers(20), 4), "another dataset: its class"),
        (DataLoader(range(20), 4), DataLoader(kit.Stream(20), 4), "another dataset"),
        (subset(0), subset(1), "another dataset: its subset"),
        (DataLoader(Mix([range(4), range(6)])), DataLoader(Mix([range(6), range(4)])), "its mix"),
        (DataLoader(range(20), 4), DataLoader(range(20), 5), "its batch size is 4"),
        (DataLoader(range(20), 4), DataLoader(range(20), 4, True), "its sampler"),
        (DataLoader(kit.Stream(9)), DataLoader(kit.Stream(9), num_workers=2), "same num_workers"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_with_the_reason(first, second, reason):
    with pytest.raises(StokerError, match=reason):
        second.load_state_dict(stop(first, 1)[0])


def test_between_epochs_the_loader_may_change():
    state = stop(DataLoader(range(20), 4), 5)[0]
    assert len(list(resumed(DataLoader(range(20), 5, True, num_workers=1), state))) == 4


def test_what_is_no_state_or_a_damaged_one_is_refused():
    loader = DataLoader(range(20), 4, True)
    state = stop(loader, 1)[0]
    broken = {"torch": {"__stoker__": "bytes", "content": "AAAA"}}
    for wrong, reason in [
        (None, "not the state of"),
        ({"model": 1}, "not the state of"),
        (state | {"version": 4}, "format version 4"),
        ({k: v for k, v in state.items() if k != "epoch"}, "damaged: it has no 'epoch'"),
        (state | {"delivered": -1}, "damaged"),
        (state | {"order": {}}, "damaged"),
        (state | {"order": state["order"] | {"at_pull": broken}}, "damaged"),
    ]:
        with pytest.raises(StokerError, match=reason):
            loader.load_state_dict(wrong)


def spoilt(value, path=()):
    """Each way to put a bad value in the place of one count, with the path to it."""
    if type(value) is int:
        yield from ((path, bad) for bad in (-1, "3", 1.5))
    elif isinstance(value, dict):
        for key in value.keys() - {"loader", "version", "sampler_epoch", "checks", "saved"}:
            yield from ((at, value | {key: new}) for at, new in spoilt(value[key], (*path, key)))
    elif isinstance(value, tuple) and value and isinstance(value[0], dict):
        yield from ((at, (new, *value[1:])) for at, new in spoilt(value[0], path))


@pytest.mark.parametrize("dataset", [range(20), kit.SavingStream(20)], ids=["map", "stream"])
def test_every_bad_count_is_refused_by_name(dataset):
    loader = DataLoader(dataset, 4)
    cases = list(spoilt(stop(loader, 2)[0]))
    assert len(cases) >= 30
    for path, state in cases:
        with pytest.raises(StokerError, match=f"damaged.*'{path[-1]}'"):
            loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("changes", "in_order", "name"),
    [
        ({"delivered": 1}, {}, "delivered"),
        ({"out_of_turn": [1]}, {}, "out_of_turn"),
        ({"streams": None}, {}, "streams"),
        ({"rank": 1}, {}, "rank"),
        ({"midway": "yes"}, {}, "midway"),
        ({"base_seed": None}, {}, "base_seed"),
        ({"loader": None}, {}, "loader"),
        ({"globals": [["torch", "text"]]}, {}, "globals"),
        ({}, {"samples": 99}, "samples"),
        ({}, {"pulled": 10**9}, "pulled"),
        ({}, {"checks": []}, "checks"),
        ({}, {"deals": [[0, 1, 1]]}, "deals"),
        ({}, {"at_pull": {"torch": b"short"}}, "at_pull"),
    ],
)
def test_values_that_cannot_be_are_refused_by_name(changes, in_order, name):
    state = stop(loader := DataLoader(range(20), 4, True), 2)[0]
    with pytest.raises(StokerError, match=f"damaged.*'{name}'"):
        loader.load_state_dict(state | changes | {"order": state["order"] | in_order})


def test_a_state_loads_after_going_through_json():
    state, rest = stop(DataLoader(range(20), 4, sampler=kit.Bookmarked(20)), 2)
    loader = DataLoader(range(20), 4, sampler=kit.Bookmarked(20))
    assert kit.take(resumed(loader, json.loads(json.dumps(state))), None) == rest


def test_a_users_own_values_come_back_as_they_were():
    values = [b"\xff", np.float32(1.5), {1, 2}, (np.arange(4).reshape(2, 2),), {3: torch.ones(2)}]
    assert repr(plain_values.decode(kit.stored(plain_values.encode(values)))) == repr(values)


def released():
    """The loaders of states_version_1.json. That file stays as it is, whatever else changes."""
    mix = Mix({"a": range(5), "b": range(100, 130)}, [1, 1], length=24, batch_sizes=[2, 3])
    plain_mix = Mix([range(5), range(100, 130)], [1, 1], length=24)
    return {
        "shuffled": DataLoader(range(12), 3, True, num_workers=1),
        "generator": DataLoader(range(12), 3, True, generator=kit.seeded(0)),
        "ended": DataLoader(plain_mix, 12, sampler=data.DistributedSampler(plain_mix, 1, 0)),
        "batch_sizes": DataLoader(mix, sampler=data.DistributedSampler(mix, 2, 1)),
        "sampler": DataLoader(range(12), 3, sampler=kit.Bookmarked(12)),
        "stream": DataLoader(kit.SavingStream(14), 3, num_workers=2),
        "replayed": DataLoader(kit.Stream(14), 3),
        "zip": Zip([DataLoader(range(3), 3, True), DataLoader(range(12), 3)], mode="cycle"),
    }


@pytest.mark.filterwarnings("ignore:.*is replayed from")
@pytest.mark.parametrize("kind", released())
def test_states_of_version_1_still_load(kind):
    saved = json.loads(Path(__file__).with_name("states_version_1.json").read_text())[kind]
    assert kit.take(resumed(released()[kind], saved["state"]), None) == saved["rest"]
