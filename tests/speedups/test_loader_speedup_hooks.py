"""When the training process makes the speedups' hooks."""

import os

import pytest
from loader_kit import Calls, flat

from stoker._speedups.runtime import registry


@pytest.mark.parametrize("speedups", [True, False])
def test_forked_workers_inherit_them_unless_speedups_are_off(load, monkeypatch, speedups):
    calls, trainer = [], os.getpid()
    monkeypatch.setattr(registry, "declare_hooks", lambda: calls.append(os.getpid()))
    loader = load(Calls(lambda index: calls.count(trainer), 4), speedups=speedups)
    assert flat(loader) == [int(speedups)] * 4
