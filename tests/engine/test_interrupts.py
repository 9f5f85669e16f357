"""Ctrl-C at any point of `next()` loses no batch, and is never swallowed."""

import contextlib
import signal
import subprocess
import sys

import many_kit as kit
import numpy as np
import pytest
import torch
from loader_kinds import whole_numbers
from loader_kit import Calls

from stoker import DataLoader, StokerError, Zip

pytestmark = pytest.mark.filterwarnings("ignore:.*is replayed from")
KINDS = {
    "map": lambda **o: DataLoader(range(8), 2, True, generator=kit.seeded(0), **o),
    "own state": lambda **o: DataLoader(range(8), 2, sampler=kit.Bookmarked(8), **o),
    "stream": lambda **o: DataLoader(kit.Stream(8), 2, **o),
    "saving stream": lambda **o: DataLoader(kit.SavingStream(8), 2, **o),
}


def at_call(number, action, interrupt):
    """Run `action`. At its `number`th call, `interrupt` runs, as a signal's handler would."""

    def trace(frame, event, argument):
        nonlocal number
        number -= "<genexpr>" not in frame.f_code.co_name  # Closing one handles no signal.
        if not number:
            sys.settrace(None)
            interrupt()

    sys.settrace(trace)
    try:
        return action()
    finally:
        sys.settrace(None)


def ctrl_c():
    raise KeyboardInterrupt


def numbers(batches):
    return whole_numbers(kit.take(batches, None))


def rest_from(make, state):
    with make() as loader:
        loader.load_state_dict(state)
        return numbers(loader)


@pytest.mark.parametrize("before", [0, 1, 3], ids=["first", "second", "last"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.many_cases
def test_at_every_call_without_workers(kind, before):
    make = KINDS[kind]
    for call in range(2, 10_000, 1 if before else 7):
        batches = iter(loader := make())
        seen = whole_numbers(kit.take(batches, before))
        try:
            at_call(call, batches.__next__, ctrl_c)
        except KeyboardInterrupt:
            assert sorted(seen + rest_from(make, loader.state_dict())) == list(range(8)), call
            try:
                assert sorted(seen + numbers(batches)) == list(range(8)), call
            except StokerError as error:
                assert "interrupted" in str(error)
        else:
            break
    assert call > 10


@pytest.mark.parametrize("before", [1, 2], ids=["midway", "as a loader restarts"])
@pytest.mark.parametrize("stream", [kit.Stream, kit.SavingStream])
@pytest.mark.many_cases
def test_at_every_call_of_a_zip_with_a_stream(stream, before):
    def make():
        return Zip([DataLoader(stream(4), 2), KINDS["map"]()], mode="cycle")

    whole = numbers(make())
    for call in range(2, 10_000, 1 if before == 1 else 5):
        steps = iter(zipped := make())
        seen = whole_numbers(kit.take(steps, before))
        try:
            at_call(call, steps.__next__, ctrl_c)
        except KeyboardInterrupt:
            assert seen + rest_from(make, zipped.state_dict()) == whole, call
        else:
            break
    assert call > 10


class Arrival:
    """Runs `Arrival.action` in the training process as the batch of sample 3 is opened."""

    action = None

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return Arrival.arrive, (self.number,)

    @staticmethod
    def arrive(number):
        if number == 3 and (action := Arrival.action):
            Arrival.action = None
            action()
        return number


class Arrivals(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Arrival, range(6))


@pytest.mark.parametrize(
    "dataset", [list(map(Arrival, range(6))), Arrivals()], ids=["map", "stream"]
)
def test_as_a_workers_batch_is_handed_over(dataset):
    def make():
        forked = {"num_workers": 1, "multiprocessing_context": "fork"}  # A pickle would arrive too.
        return DataLoader(dataset, collate_fn=lambda samples: samples, **forked)

    def handler():
        states.append(loader.state_dict())
        raise SystemExit

    states, seen, Arrival.action = [], [], handler
    with make() as loader:
        batches = iter(loader)
        with pytest.raises(SystemExit):
            for batch in batches:
                seen += batch
        states.append(loader.state_dict())
        with pytest.raises(StokerError, match="interrupted"):
            next(batches)
    assert [seen + rest_from(make, state) for state in states] == [list(range(6))] * 2


def test_a_batch_that_was_interrupted_in_its_dataset_is_loaded_again():
    class Once(kit.Numbers):
        def __getitem__(self, index):
            super().__getitem__(index)
            return ctrl_c() if self.loaded == [0, 1, 2, 3] else index

    batches = iter(DataLoader(Once(6), 2))
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert kit.flat(batches) == [2, 3, 4, 5]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), SystemExit(3)], ids=repr)
@pytest.mark.parametrize("call", [1, 2, 4])
def test_an_interrupt_while_a_batch_dies_reaches_the_loop(error, call):
    if call == 1 and sys.version_info < (3, 11):
        pytest.skip("unlike a signal, a tracer runs outside the `try` of a generator that resumes")

    def handler(*_):
        raise error

    def drop():
        held.clear()
        for _ in range(100):
            pass

    earlier = signal.signal(signal.SIGUSR1, handler)
    with DataLoader(torch.ones(4, 100_000), num_workers=1) as loader:
        held = [next(batches := iter(loader))]
        try:
            with pytest.raises(type(error)) as caught:
                at_call(1 + call, drop, lambda: signal.raise_signal(signal.SIGUSR1))
        finally:
            signal.signal(signal.SIGUSR1, earlier)
        assert caught.value.args == error.args
        assert loader.state_dict()["delivered"] == 1 and batches is not None


def test_an_unfinished_iterator_says_nothing_at_exit():
    script = """
import torch, stoker
sampler = torch.utils.data.DistributedSampler(range(100), 2, 0)
iterators = [iter(stoker.DataLoader(range(100), 4, sampler=sampler, num_workers=n)) for n in (0, 1)]
[next(one) for one in iterators]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_speedups_outlast_an_interrupt_at_any_call(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(3))
    for call in range(2, 400):
        batches = iter(DataLoader(Calls(lambda _: np.load(path), 1)))
        with contextlib.suppress(KeyboardInterrupt):
            at_call(call, batches.__next__, ctrl_c)
        list(loader := DataLoader(Calls(lambda _: np.load(path), 1)))
        assert loader.stats().speedups == {"np.load": 1}
