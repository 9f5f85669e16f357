import pytest

from stoker._native import native
from stoker._speedups.runtime import paths, session


@pytest.fixture(autouse=True)
def _paths_start_on(monkeypatch):
    """And no sampled check hides a wrong result from the test, by delivering the right one."""
    monkeypatch.setattr(paths, "CHECKED_FIRST", 0)
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1 << 60)
    yield
    paths.switched_off.clear()
    session._announced.clear()


@pytest.fixture(params=["avx2", "plain"])
def kernels(request):
    wanted = request.param == "avx2"
    if native.core().stoker_dispatch(wanted) != wanted:
        pytest.skip("this processor has no AVX2")
    yield
    native.core().stoker_dispatch(True)
