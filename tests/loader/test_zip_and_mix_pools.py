"""Zip's steps, and the workers that a Zip or a Mix shares."""

import gc
import os
import time

import many_kit as kit
import psutil
import pytest
import torch
from many_kit import Numbers
from torch.utils import data

from stoker import DataLoader, Mix, StokerError, StokerWarning, Zip
from stoker._engine.prefetch import PrefetchPolicy

pytestmark = pytest.mark.filterwarnings(
    "error::stoker.StokerWarning", "ignore:This DataLoader will create"
)
WORKERS = pytest.mark.parametrize("workers", [0, 2])


class Whereabouts(Numbers):
    def __getitem__(self, index):
        info = data.get_worker_info()
        return os.getpid(), info.id, info.num_workers, info.dataset.first


class Large(Numbers):
    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.full((1 << 18,), float(self.first + index))


class Gated(Numbers):
    """Sample 4 waits until a file exists."""

    def __init__(self, length, gate):
        super().__init__(length)
        self.gate = gate

    def __getitem__(self, index):
        while index == 4 and not self.gate.exists():
            time.sleep(0.01)
        return index


class Interrupts(Numbers):
    def __getitem__(self, index):
        if index == 4:
            raise KeyboardInterrupt
        return index


def loaders(*lengths, kind=DataLoader, **options):
    return [kind(Numbers(n, 100 * at), 2, **options) for at, n in enumerate(lengths)]


def are_gone(pids):
    return not any(map(psutil.pid_exists, pids))


@WORKERS
@pytest.mark.parametrize("kind", [DataLoader, data.DataLoader])
@pytest.mark.many_cases
def test_steps_are_those_of_zip_over_stock_loaders(kind, workers):
    options = {"shuffle": True, "num_workers": workers}
    torch.manual_seed(0)
    zipped = Zip(loaders(9, 5, 20, kind=kind, **options))
    ours = [kit.take(zipped, None) for _ in range(2)]
    torch.manual_seed(0)
    stock = loaders(9, 5, 20, kind=data.DataLoader, **options)
    assert ours == [kit.take(zip(*stock, strict=False), None) for _ in range(2)]
    assert len(zipped) == len(ours[0]) == 3


@WORKERS
def test_cycle_restarts_the_shorter_loaders_in_new_orders(workers):
    short, long = loaders(8, 40, shuffle=True, num_workers=workers)
    zipped = Zip({"short": short, "long": long}, mode="cycle")
    steps = list(zipped)
    assert len(steps) == len(zipped) == 20
    assert sorted(kit.flat(step["long"] for step in steps)) == list(range(100, 140))
    passes = [tuple(kit.flat(s["short"] for s in steps[at : at + 4])) for at in range(0, 20, 4)]
    assert all(sorted(one) == list(range(8)) for one in passes) and len(set(passes)) > 2


def test_persistent_workers_reshuffle_restarts_in_every_epoch():
    members = loaders(12, 24, shuffle=True, num_workers=1, persistent_workers=True)
    with Zip(members, mode="cycle") as zipped:
        first, second = (kit.flat(step[0] for step in zipped)[12:] for _ in range(2))
    assert first != second


@WORKERS
def test_streams_and_loaders_with_an_iterator_of_their_own(workers):
    class Doubling(data.DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    stream = DataLoader(kit.ReaderStream(3), None, num_workers=workers and 1)
    zipped = Zip([Doubling(range(2)), stream, *loaders(10, num_workers=workers)], mode="cycle")
    steps = kit.take(zipped, None)
    assert [step[0] for step in steps] == [[0], [2], [0], [2], [0]]
    assert sorted(step[1][0] for step in steps[:3]) == [0, 1, 2]
    with pytest.raises(StokerError, match="loader 0 has an iterator of its own"):
        zipped.load_state_dict(zipped.state_dict())


@pytest.mark.parametrize("persistent", [False, True])
def test_one_pool_serves_all_and_each_loader_keeps_its_workers_identity(persistent):
    members = [
        DataLoader(Whereabouts(6, n), None, num_workers=n, persistent_workers=persistent)
        for n in (3, 2, 1, 3)
    ]
    with Zip(members) as zipped:
        steps = list(zipped)
        pids = {pid for step in steps for pid, *_ in step}
        assert len(pids) == 3
        for number, step in enumerate(steps):
            assert [one[1:] for one in step] == [[number % n, n, n] for n in (3, 2, 1, 3)]
        assert are_gone(pids) != persistent
        assert ({pid for step in zipped for pid, *_ in step} == pids) == persistent
    assert are_gone(pids)


def test_leaving_the_loop_stops_the_workers_without_the_collector():
    gc.disable()
    try:
        for step in Zip([DataLoader(Whereabouts(50), None, num_workers=1) for _ in range(2)]):
            pids = {pid for pid, *_ in step}
            break
        assert are_gone(pids)
    finally:
        gc.enable()


def test_one_small_budget_starves_no_loader():
    members = [DataLoader(Large(24, 100 * n), 2, num_workers=2, memory="9MB") for n in range(3)]
    seen = [[batch[:, -1].tolist() for batch in step] for step in Zip(members)]
    assert seen == [[[100 * n + at, 100 * n + at + 1] for n in range(3)] for at in range(0, 24, 2)]
    assert all(one.stats().batches == 12 and one.stats().peak_bytes <= 9e6 for one in members)


@WORKERS
def test_an_error_costs_one_step_and_the_loaders_stay_in_step(workers):
    members = [
        DataLoader(d, 2, num_workers=workers) for d in (range(6), kit.Broken(6, {3}), range(6))
    ]
    steps = iter(Zip(members))
    next(steps)
    with pytest.raises(OSError, match="cannot read 3"):
        next(steps)
    assert kit.take(steps, None) == [[[4, 5]] * 3]


def test_a_timeout_loses_nothing_whether_the_loop_goes_on_or_resumes(tmp_path):
    def make():
        gated = DataLoader(Gated(8, tmp_path / "gate"), 2, num_workers=1, timeout=0.3)
        return Zip([DataLoader(range(4), 2), gated], mode="cycle")

    def patiently(steps, count):
        found = []
        while len(found) < count:
            try:
                found.append(kit.listed(next(steps)))
            except StokerError as error:
                assert "timed out" in str(error)
        return found

    steps = iter(zipped := make())
    patiently(steps, 2)
    with pytest.raises(StokerError, match="timed out"):
        next(steps)
    state, rest = zipped.state_dict(), [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    (tmp_path / "gate").touch()
    assert patiently(steps, 2) == rest
    (zipped := make()).load_state_dict(state)
    assert patiently(iter(zipped), 2) == rest


def test_a_state_taken_after_an_interrupt_holds_no_half_step():
    zipped = Zip([DataLoader(range(8), 2), DataLoader(Interrupts(8), 2)])
    with pytest.raises(KeyboardInterrupt):
        list(zipped)
    state = zipped.state_dict()
    zipped = Zip([DataLoader(range(8), 2), DataLoader(type("Interrupts", (Numbers,), {})(8), 2)])
    zipped.load_state_dict(state)
    assert kit.take(zipped, None) == [[[4, 5]] * 2, [[6, 7]] * 2]


def test_a_worker_that_is_killed_costs_no_loader_a_sample():
    where = DataLoader(Whereabouts(400), None, num_workers=1, stateless=True)
    members = [where, *loaders(800, num_workers=1)]
    steps = iter(Zip(members))
    (pid, *_), first = next(steps)
    os.kill(pid, 9)
    with pytest.warns(StokerWarning, match="restarted"):
        assert kit.flat([first, *(batch for _, batch in steps)]) == list(range(800))


def test_a_running_zip_can_be_wound_back():
    members = [DataLoader(kit.Noisy(9), 2, True, num_workers=1, persistent_workers=True)]
    with Zip(members) as other, Zip(members) as zipped:
        list(zipped)
        steps = iter(zipped)
        next(steps)
        state, rest = zipped.state_dict(), kit.take(steps, None)
        list(other)
        other.load_state_dict(state)
        assert kit.take(other, None) == rest


def test_set_epoch_reaches_every_sampler():
    members = [DataLoader(range(4), sampler=data.DistributedSampler(range(4), 1, 0)) for _ in "ab"]
    Zip(members).sampler.set_epoch(3)
    assert [one.sampler.epoch for one in members] == [3, 3]


def test_an_empty_loader_ends_a_zip_and_cannot_be_cycled():
    assert list(Zip(loaders(4, 0))) == list(Zip(loaders(0, 0), mode="cycle")) == []
    with pytest.raises(StokerError, match="loader 1 is empty"):
        list(Zip(loaders(4, 0), mode="cycle"))


def test_bad_arguments_are_named():
    one = DataLoader([1])
    for arguments, options, message in [
        ([], {}, "at least one"),
        (one, {}, "not a single loader"),
        ({"a": one, "b": [1]}, {}, "loader 'b' is a list"),
        ({"a": one, "b": one}, {}, "'a' and 'b' are the same object"),
        ([one], {"mode": "longest"}, "mode must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Zip(arguments, **options)


def test_a_state_from_another_zip_changes_nothing():
    zipped = Zip(loaders(6, 8))
    next(iter(zipped))
    for other, message in [
        (Zip(loaders(6, 8), mode="cycle"), "another Zip"),
        (Zip(loaders(6, 8, 8)), "another Zip"),
        (Zip(loaders(6, 10)), "loader 1: the state is from another dataset"),
        (*loaders(6), "not the state of a stoker.DataLoader"),
    ]:
        with pytest.raises(StokerError, match=message):
            other.load_state_dict(zipped.state_dict())
        assert len(list(other)) == len(other)


def test_a_mix_of_many_sources_takes_one_pool_and_reports_each():
    class Pid(Numbers):
        def __getitem__(self, index):
            return os.getpid()

    loader = DataLoader(
        Mix([Pid(2) for _ in range(300)], with_source=True), 50, True, num_workers=2
    )
    batches = list(loader)
    assert len(set(kit.flat(pids for pids, _ in batches))) == 2
    assert sorted(kit.flat(source for _, source in batches)) == sorted([*range(300)] * 2)
    assert {n: one.samples for n, one in loader.stats().sources.items()} == dict.fromkeys(
        range(300), 2
    )


def test_persistent_workers_follow_a_weighted_mix_from_epoch_to_epoch():
    mix = Mix([Numbers(2), Numbers(12, 100)], [1, 1], length=8)
    with DataLoader(mix, 4, True, num_workers=2, persistent_workers=True) as loader:
        seen = [n for _ in range(3) for n in kit.flat(loader)]
    assert sorted(seen) == [0] * 6 + [1] * 6 + list(range(100, 112))


@WORKERS
def test_an_error_in_a_mix_names_the_source(workers):
    loader = DataLoader(Mix({"good": range(3), "scans": kit.Broken(3, {1})}), num_workers=workers)
    with pytest.raises(OSError) as caught:
        list(loader)
    assert "index 1 of dataset's source 'scans'" in str(caught.getrepr(style="native"))


def test_the_work_for_a_batch_does_not_grow_with_the_number_of_loaders(monkeypatch):
    looks, depth = [], PrefetchPolicy.depth
    monkeypatch.setattr(PrefetchPolicy, "depth", lambda self: looks.append(None) or depth(self))
    loaders = [DataLoader(Numbers(8, 10 * n), 2, num_workers=1) for n in range(150)]
    steps = [torch.stack(step)[:, 0].tolist() for step in Zip(loaders)]
    assert steps == [[10 * n + first for n in range(150)] for first in range(0, 8, 2)]
    assert len(looks) < 40 * 4 * 150
