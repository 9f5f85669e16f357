"""After a resume, later epochs are those of an unbroken run, whatever the script restores."""

import random

import many_kit as kit
import numpy as np
import pytest
import torch
from loader_kinds import KINDS, set_epoch, whole_numbers

from stoker import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
EPOCHS = 4


def script(make, checkpoint=None, restores=None, step=kit.draws, each_epoch=lambda epoch: None):
    """The steps of a run, and a checkpoint after each. It starts as a training script does."""
    kit.seed_all(0)
    if checkpoint is None or restores:
        torch.nn.Linear(30, 30)
    steps, checkpoints, first = [], [], 0
    with make() as loader:
        if checkpoint is not None:
            state, generators, first = checkpoint
            if restores == "before":
                kit.set_global_states(generators)
            loader.load_state_dict(kit.stored(state))
            if restores == "after":
                kit.set_global_states(generators)
            elif restores is None:
                torch.nn.Linear(30, 30)  # The model may be built before the loader or after it.
        for epoch in range(first, EPOCHS):
            each_epoch(epoch)
            set_epoch(loader, epoch)
            for batch in loader:
                step()
                steps.append((epoch, kit.listed(batch)))
                checkpoints.append((loader.state_dict(), kit.global_states()))
    return steps, [(*one, epoch) for one, (epoch, _) in zip(checkpoints, steps[1:], strict=False)]


def check(make, seen=whole_numbers, restores=None, **options):
    """From the middle of the second epoch and from its end, and then from the resumed run again."""
    steps, checkpoints = script(make, **options)
    epochs = [epoch for epoch, _ in steps]
    for done in (epochs.index(1) + 1, epochs.index(2)):
        rest, later = script(make, checkpoints[done - 1], restores, **options)
        assert [seen(b) for _, b in rest] == [seen(b) for _, b in steps[done:]], done
    rest, _ = script(make, later[0], restores, **options)
    assert [seen(b) for _, b in rest] == [seen(b) for _, b in steps[done + 1 :]]


@pytest.mark.parametrize("restores", [None, "before", "after"])
@pytest.mark.parametrize(
    "kind", ["shuffled", "weighted sampler", "eager sampler", "batch_sizes", "zip, cycling"]
)
@pytest.mark.many_cases
def test_orders(kind, restores):
    check(KINDS[kind], restores=restores)


@pytest.mark.parametrize("kind", ["numpy's generator", "shuffled stream", "saving iterator"])
def test_samplers_and_streams_that_draw_from_the_global_generators(kind):
    check(KINDS[kind], step=lambda: None)


def test_the_draws_of_workers():
    check(lambda: DataLoader(kit.Noisy(8), 4, num_workers=1), seen=kit.listed)


def shuffled():
    return DataLoader(range(12), 4, True)


def test_with_dropout_and_a_validation_loader():
    def step():
        torch.nn.functional.dropout(torch.randn(40, 400))
        list(DataLoader(range(2)))

    check(shuffled, step=step)


@pytest.mark.parametrize("seed", [lambda epoch: 5 + epoch, lambda epoch: 0], ids=["anew", "alike"])
def test_a_script_that_seeds_every_epoch_has_its_way(seed):
    check(shuffled, each_epoch=lambda epoch: torch.manual_seed(seed(epoch)))


def test_the_scripts_own_draws_go_on_from_its_own_seed():
    def draws_after_two_epochs(checkpoint):
        kit.seed_all(7)
        loader = shuffled()
        loader.load_state_dict(checkpoint)
        list(loader), list(loader)
        return torch.rand(()).item(), np.random.rand(), random.random()

    between_epochs = script(shuffled)[1][2][0]
    assert draws_after_two_epochs(between_epochs) == draws_after_two_epochs({})
