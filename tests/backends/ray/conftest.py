import weakref
from pathlib import Path

import pytest
import ray_kit
from loader_kit import Numbers

import stoker

_running = {}


def _stop(name):
    if name in _running:
        _running.pop(name).close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """One cluster serves this folder, and is gone before other tests fork."""
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path.parent != Path(__file__).parent:
            _stop("keeper")
            _stop("cluster")


def pytest_keyboard_interrupt():
    _stop("keeper")
    _stop("cluster")


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    if "cluster" not in _running:
        _running["cluster"] = ray_kit.Cluster()
    return _running["cluster"]


@pytest.fixture
def no_cluster():
    pytest.importorskip("ray")
    _stop("keeper")
    _stop("cluster")


@pytest.fixture
def idle_cluster(cluster):
    """With no actor left from earlier tests."""
    _stop("keeper")
    return cluster


@pytest.fixture
def load(request, cluster):
    """As the local `load`. An open loader keeps the actors warm from one test to the next."""
    if "idle_cluster" not in request.fixturenames and "keeper" not in _running:
        keeper = stoker.DataLoader(Numbers(ray_kit.CPUS), num_workers=ray_kit.CPUS, backend="ray")
        _running["keeper"] = keeper
        list(keeper)
    made = weakref.WeakSet()

    def load(dataset, **options):
        defaults = {"num_workers": 2} | ({} if "batch_sampler" in options else {"batch_size": 4})
        loader = stoker.DataLoader(dataset, **defaults | {"backend": "ray"} | options)
        made.add(loader)
        return loader

    yield load
    for loader in list(made):
        loader.close()
