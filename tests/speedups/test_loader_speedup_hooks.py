"""When the training process makes the speedups' hooks."""

import pytest
from loader_kit import Calls, flat

from stoker._speedups import session


@pytest.mark.parametrize("speedups", [True, False])
def test_forked_workers_inherit_them_unless_speedups_are_off(load, monkeypatch, speedups):
    calls = []
    monkeypatch.setattr(session, "prepare", lambda: calls.append("prepared"))
    loader = load(Calls(lambda index: len(calls), 4), speedups=speedups)
    assert flat(loader) == [int(speedups)] * 4
