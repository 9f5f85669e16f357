"""The hooks that tools listen to, and the errors whose fields they read."""

import threading
import time

import pytest

import stoker
from stoker._util import events
from stoker._util.errors import LoaderTimeoutError, UnpicklableError


class Recorder(events.Observer):
    def __init__(self):
        self.heard = []

    def around_iter(self, begin, loader):
        self.heard.append("iter")
        return begin(loader)

    def around_next(self, fetch, iterator):
        batch = fetch(iterator)
        self.heard.append(batch.tolist())
        return batch

    def on_task_begin(self, name, keys):
        self.heard.append(("begin", keys))

    def on_task_fetched(self):
        self.heard.append("fetched")

    def on_task_end(self):
        self.heard.append("end")


@pytest.fixture
def recorders():
    pair = [Recorder(), Recorder()]
    events.observers += pair
    yield pair
    for one in pair:
        events.observers.remove(one)


def test_every_observer_hears_each_event_once(recorders):
    assert [batch.tolist() for batch in stoker.DataLoader(range(2), batch_size=2)] == [[0, 1]]
    for one in recorders:
        assert one.heard == ["iter", ("begin", [0, 1]), "fetched", "end", [0, 1]]


def test_a_zip_tells_of_each_of_its_loaders(recorders):
    next(iter(stoker.Zip([stoker.DataLoader([1]), stoker.DataLoader([2])])))
    heard = recorders[0].heard
    assert heard.count("iter") == 2
    assert [one for one in heard if type(one) is list] == [[1], [2]]


class Sleeper:
    def __init__(self):
        self.lock = threading.Lock()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(20)


def test_a_timeout_says_how_long():
    options = {"num_workers": 1, "timeout": 0.2, "multiprocessing_context": "fork"}
    with stoker.DataLoader(Sleeper(), **options) as loader:
        batches = iter(loader)
        with pytest.raises(LoaderTimeoutError, match=r"after 0\.2 seconds"):
            next(batches)


def test_a_refusal_says_which_attribute():
    loader = stoker.DataLoader(Sleeper(), num_workers=1, multiprocessing_context="spawn")
    with loader, pytest.raises(UnpicklableError) as caught:
        next(iter(loader))
    assert caught.value.path == "dataset.lock"
