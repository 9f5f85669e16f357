"""Every kind of loader is stopped at random points, and must go on as if it had not been."""

import os
import random
from typing import Any, NamedTuple

import many_kit as kit
import pytest
import torch
from loader_kinds import FLEXIBLE, KINDS, PERSISTENT, set_epoch, whole_numbers

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*is replayed from", "ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:Skipped", "ignore:.*epoch has not changed"),
]
EPOCHS = 3
EFFORT = int(os.environ.get("RESUME_EFFORT", "1"))  # Raise it to try more points.


class Stop(NamedTuple):
    steps: int  # Over all epochs.
    epoch: int  # That the next batch belongs to.
    state: dict[str, Any]
    generators: Any


def train(loader, first_epoch=0, look=lambda steps, epoch: None):
    steps = []
    for epoch in range(first_epoch, EPOCHS):
        look(steps, epoch)
        set_epoch(loader, epoch)
        batches = iter(loader)
        look(steps, epoch)
        for batch in batches:
            steps.append((epoch, kit.listed(batch), torch.rand(()).item()))
            look(steps, epoch)
    return steps


def record(make):
    stops = []

    def look(steps, epoch):
        stops.append(Stop(len(steps), epoch, loader.state_dict(), kit.global_states()))

    kit.seed_all(0)
    with make() as loader:
        steps = train(loader, look=look)
    return steps, [s._replace(epoch=steps[s.steps][0]) for s in stops if s.steps < len(steps)]


def check(make, make_again, count, seed):
    """From just after an epoch's last batch, and from `count` other points."""
    steps, stops = record(make)
    ends = [s for s in stops if s.steps and steps[s.steps - 1][0] < s.epoch]
    for stop in [ends[0], *random.Random(seed).sample(stops, min(count, len(stops)))]:
        kit.seed_all(99)
        with make_again() as loader:
            kit.set_global_states(stop.generators)
            loader.load_state_dict(kit.stored(stop.state))
            assert train(loader, stop.epoch) == steps[stop.steps :], (stop.steps, stop.epoch)
    return steps


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.many_cases
def test_without_workers(kind):
    steps = check(KINDS[kind], KINDS[kind], 12 * EFFORT, kind)
    kit.seed_all(0)
    assert train(KINDS[kind]()) == steps, "taking states changed the run"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.many_cases
def test_with_workers(kind):
    make = KINDS[kind]
    again = random.Random(kind).choice([1, 1, 3]) if kind in FLEXIBLE else 2
    check(lambda: make(num_workers=2), lambda: make(num_workers=again), EFFORT, kind)


@pytest.mark.parametrize("kind", PERSISTENT)
@pytest.mark.many_cases
def test_with_persistent_workers(kind):
    def make():
        return KINDS[kind](num_workers=2, persistent_workers=True)

    check(make, make, 2 * EFFORT, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_an_epoch_needs_no_global_generator_and_leaves_it_alone(kind):
    kit.seed_all(0)
    loader = KINDS[kind]()
    set_epoch(loader, 2)
    batches = iter(loader)
    kit.take(batches, 0 if kind == "one batch" else 1)
    state, rest = loader.state_dict(), kit.take(batches, None)
    kit.seed_all(1)
    loader = KINDS[kind]()
    before = kit.global_states()
    loader.load_state_dict(state)
    batches = iter(loader)
    assert kit.global_states() == before
    assert whole_numbers(kit.take(batches, None)) == whole_numbers(rest)
