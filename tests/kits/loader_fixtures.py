"""Fixtures for the tests that go through `stoker.DataLoader`."""

import logging
import re
import warnings
import weakref

import pytest
from loader_kit import SETTINGS, Numbers, Tally

import stoker


class Reports(logging.Handler):
    """What stoker has told the user during a test."""

    def __init__(self, caught):
        super().__init__(logging.WARNING)
        self.caught = caught
        self.logged = []

    def emit(self, record):
        self.logged.append(record.getMessage())

    def warnings(self, pattern=""):
        ours = (w for w in self.caught if issubclass(w.category, stoker.StokerWarning))
        return [str(w.message) for w in ours if re.search(pattern, str(w.message), re.I | re.S)]

    def said(self, pattern=""):
        """Warnings and log lines alike."""
        lines = [line for line in self.logged if re.search(pattern, line, re.I | re.S)]
        return self.warnings(pattern) + lines

    def one_warning(self, pattern):
        found = self.warnings(pattern)
        assert len(found) == 1, self.warnings()
        return found[0]


@pytest.fixture(autouse=True)
def _no_false_alarm(request):
    """In a `test_loader_*` or `test_ray_*` file, a test without `reports` must cause none."""
    if request.path.name.startswith(("test_loader_", "test_ray_")):
        request.getfixturevalue("_listener")


@pytest.fixture
def _listener(request):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        listener = Reports(caught)
        logging.getLogger("stoker").addHandler(listener)
        yield listener
        logging.getLogger("stoker").removeHandler(listener)
    if "reports" not in request.fixturenames and listener.said():
        pytest.fail(f"false alarm: {listener.said()}")


@pytest.fixture
def reports(_listener):
    return _listener


@pytest.fixture
def tally(tmp_path):
    return Tally(tmp_path / "tally")


@pytest.fixture(scope="session")
def _fork_server_keepers():
    """Loaders that keep the template process alive, so that it imports torch only once."""
    keepers = {}
    yield keepers
    for keeper in keepers.values():
        keeper.close()


@pytest.fixture
def load(request, monkeypatch, _fork_server_keepers):
    """Builds loaders, by default with two workers and batches of four. See `loader_kit.under`."""
    setting = getattr(request, "param", "fork")
    platform, context = SETTINGS[setting]
    if platform:
        monkeypatch.setenv("STOKER_PLATFORM", platform)
    made = weakref.WeakSet()

    def load(dataset, **options):
        defaults = {"num_workers": 2} | ({} if "batch_sampler" in options else {"batch_size": 4})
        if options.get("num_workers") != 0:
            defaults["multiprocessing_context"] = context
        loader = stoker.DataLoader(dataset, **defaults | options)
        made.add(loader)
        return loader

    if context in ("spawn", "forkserver") and setting not in _fork_server_keepers:
        keeper = stoker.DataLoader(Numbers(1), num_workers=1, multiprocessing_context=context)
        list(keeper)
        _fork_server_keepers[setting] = keeper
    yield load
    for loader in list(made):
        loader.close()
