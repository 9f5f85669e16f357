"""The constructor takes, refuses and stores what stock's does."""

import inspect
import multiprocessing.context
import os
import pickle
import queue
import threading

import pytest
import torch
from loader_kit import Calls, Numbers, Shards, flat, in_child, pid, rows, worker_id
from torch.utils.data import DataLoader as Stock

import stoker
from stoker._engine.settings import read_settings
from stoker._launch.options import FIELDS, Options
from stoker._system import host

EXTRAS = {"threads": 1, "memory": "auto", "device": None, "on_error": "raise"}


def test_signature_is_stocks_plus_keyword_only_extras():
    assert issubclass(stoker.DataLoader, Stock)
    ours, theirs = (inspect.signature(c.__init__).parameters for c in (stoker.DataLoader, Stock))
    assert [name for name in ours if name in theirs] == list(theirs)
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default)
    for name, default in EXTRAS.items():
        assert (ours[name].kind, ours[name].default) == (inspect.Parameter.KEYWORD_ONLY, default)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Numbers(), {"num_workers": -1}),
        (Numbers(), {"timeout": -1}),
        (Numbers(), {"num_workers": 1, "prefetch_factor": -1}),
        (Numbers(), {"prefetch_factor": 2}),
        (Numbers(), {"persistent_workers": True}),
        (Numbers(), {"multiprocessing_context": "spawn"}),
        (Numbers(), {"num_workers": 1, "multiprocessing_context": "teleport"}),
        (Numbers(), {"num_workers": 1, "multiprocessing_context": 3}),
        (Numbers(), {"sampler": [0], "shuffle": True}),
        (Numbers(), {"batch_sampler": [[0]], "batch_size": 2}),
        (Numbers(), {"batch_sampler": [[0]], "shuffle": True}),
        (Numbers(), {"batch_sampler": [[0]], "sampler": [0]}),
        (Numbers(), {"batch_sampler": [[0]], "drop_last": True}),
        (Numbers(), {"batch_size": None, "drop_last": True}),
        (Numbers(), {"batch_size": 0}),
        (Numbers(0), {"shuffle": True}),
        (Shards(4), {"shuffle": True}),
        (Shards(4), {"sampler": [0]}),
        (Shards(4), {"batch_sampler": [[0]]}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else type(value).__name__,
)
def test_refuses_what_stock_refuses(dataset, options):
    with pytest.raises((ValueError, TypeError)) as theirs:
        Stock(dataset, **options)
    with pytest.raises(theirs.type) as ours:
        stoker.DataLoader(dataset, **options)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_workers", "many"),
        ("threads", 0),
        ("threads", 1.5),
        ("threads", "4"),
        ("memory", "plenty"),
        ("memory", "2 parsecs"),
        ("memory", -1),
        ("memory", 0),
        ("memory", float("nan")),
        ("on_error", "ignore"),
        ("skip_limit", 5),
        ("skip_limit", -0.1),
        ("skip_limit", "5%"),
        ("skip_limit", float("nan")),
    ],
)
def test_a_bad_extra_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        stoker.DataLoader(Numbers(), **{name: value})


@pytest.mark.parametrize("options", [{"num_workers": 1, "prefetch_factor": 0}, {"timeout": 1}])
def test_some_settings_fail_only_at_iter(options):
    loader = stoker.DataLoader(Numbers(), **options)
    with pytest.raises(AssertionError):
        iter(loader)


def test_more_workers_than_cores_warns():
    with pytest.warns(UserWarning, match="worker"):
        stoker.DataLoader(Numbers(), num_workers=os.cpu_count() + 1)


@pytest.mark.parametrize(
    "name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"]
)
def test_frozen_attributes(name):
    with pytest.raises(ValueError, match=name):
        setattr(stoker.DataLoader(Numbers()), name, None)


def test_other_settings_are_read_at_iter(tally):
    loader = stoker.DataLoader(Calls(worker_id, 6), num_workers=1)
    assert flat(loader) == [0] * 6
    loader.num_workers = 3
    loader.collate_fn = tuple
    loader.worker_init_fn = tally.add
    assert list(loader) == [(0,), (1,), (2,)] * 2
    assert sorted(tally.numbers()) == [0, 1, 2]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"batch_sampler": [[0]]}, {"batch_size": None}]
)
def test_stored_attributes_equal_stocks(options):
    ours, theirs = (c(range(8), **options) for c in (stoker.DataLoader, Stock))
    for name, value in vars(theirs).items():
        if not name.startswith("_") and "sampler" not in name:
            assert getattr(ours, name) == value, name
    assert not hasattr(ours, "shuffle")


def test_extras_are_plain_attributes_so_that_frameworks_can_rebuild_the_loader():
    extras = {"threads": 3, "memory": "1GB", "on_error": "skip"}
    assert extras.items() <= vars(stoker.DataLoader(Numbers(), **extras)).items()


def test_length_is_never_cached(load):
    dataset = Numbers(8)
    loader = load(dataset)
    assert (len(loader), rows(loader)) == (2, list(range(8)))
    dataset.length = 13
    assert (len(loader), rows(loader)) == (4, list(range(13)))


def test_generic_alias_and_subclass():
    class Mine(stoker.DataLoader[torch.Tensor]):
        def __iter__(self):
            return (batch + 1 for batch in super().__iter__())

    assert flat(Mine(range(4), num_workers=1)) == [1, 2, 3, 4]


def test_auto_workers_is_a_number_that_fits_the_cores():
    loader = stoker.DataLoader(range(64), 4, num_workers="auto", persistent_workers=True)
    with loader:
        assert 1 <= loader.num_workers <= len(os.sched_getaffinity(0))
        assert flat(loader) == list(range(64))


def test_auto_workers_follows_affinity():
    def check():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        assert stoker.DataLoader(Numbers(), num_workers="auto").num_workers == 1

    in_child(check)


def test_auto_workers_shares_the_cores_among_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    assert stoker.DataLoader(Numbers(), num_workers="auto").num_workers == 1


def test_auto_workers_are_counted_at_the_first_iter(monkeypatch):
    monkeypatch.setattr(host, "auto_workers", lambda: 2)
    loader, chosen = (stoker.DataLoader(Calls(worker_id, 4), num_workers="auto") for _ in range(2))
    chosen.num_workers = 0
    monkeypatch.setattr(host, "auto_workers", lambda: 1)  # The launcher has started the ranks.
    assert (flat(loader), loader.num_workers) == ([0] * 4, 1)
    iter(chosen)
    assert chosen.num_workers == 0
    monkeypatch.setattr(host, "auto_workers", lambda: 2)
    assert flat(loader) == [0] * 4


@pytest.mark.parametrize("name", FIELDS)
def test_a_subclasss_attribute_is_not_an_option(name):
    class Before(stoker.DataLoader):
        def __init__(self, dataset):
            setattr(self, name, "cv2")
            super().__init__(dataset)

    class After(stoker.DataLoader):
        def __init__(self, dataset):
            super().__init__(dataset)
            setattr(self, name, "cv2")

    own = [type("Own", (stoker.DataLoader,), {name: v}) for v in ("cv2", property(lambda _: "cv2"))]
    for kind in (Before, After, *own):
        loader = kind(range(3))
        assert (flat(loader), getattr(loader, name)) == ([0, 1, 2], "cv2")


def test_a_subclass_sets_options_by_argument_and_the_loader_itself_by_attribute_too():
    class Mine(stoker.DataLoader):
        device = "cpu"

    assert next(iter(Mine(range(2), device="meta"))).is_meta
    assert Mine(range(2), threads=3).threads == 3
    loader = stoker.DataLoader(range(2))
    loader.device = "meta"
    assert next(iter(loader)).is_meta


def test_a_context_of_the_users_own_is_left_to_torch(capfd):
    class Thread(threading.Thread):
        pid = property(id)

    class Queue(queue.Queue):
        close = cancel_join_thread = lambda self: None

    def check():
        context = type("Threads", (multiprocessing.context.ForkContext,), {})()
        context.Process, context.Queue = Thread, Queue
        loader = stoker.DataLoader(Calls(pid, 4), num_workers=1, multiprocessing_context=context)
        assert flat(loader) == [os.getpid()] * 4

    in_child(check)
    assert "its multiprocessing_context is a Threads" in capfd.readouterr().err


def test_every_option_is_a_parameter_with_the_same_default():
    parameters = inspect.signature(stoker.DataLoader.__init__).parameters
    assert {name: parameters[name].default for name in FIELDS} == vars(Options())


def test_a_pickle_of_a_subclass_keeps_its_options_and_nothing_else():
    loader = Subclass(range(8), threads=2, num_workers="auto")
    list(loader)
    copied = pickle.loads(pickle.dumps(loader))
    assert read_settings(copied).is_auto and read_settings(copied).spec.threads == 2
    assert copied.stats().batches == 0


def test_an_absurd_prefetch_factor_is_refused():
    with pytest.raises(ValueError, match="prefetch_factor"):
        stoker.DataLoader(range(8), num_workers=1, prefetch_factor=10**9)


class Subclass(stoker.DataLoader):
    pass
