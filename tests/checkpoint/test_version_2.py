"""Going on from a state of version 2, beyond the epoch that it was saved in."""

from pathlib import Path

import golden_states
import pytest
from golden_stream_states import KINDS, WAYS, batches_of
from stream_kit import joined, saved

STOPS = golden_states.read(Path(__file__).with_name("stream_states_833a11e.pt.xz"))["alone"]


@pytest.mark.parametrize("place", ["midway", "between"])
@pytest.mark.parametrize("kind", ["mix", "mix with a length"])
def test_its_epoch_stays_the_same_when_it_is_saved_again_and_again(kind, place):
    stop, seen = STOPS[kind, "workers"][place], []
    state = stop["state"]
    for count in (0, 2, 1, None):
        with KINDS[kind](**WAYS["workers"]) as loader:
            loader.load_state_dict(state)
            seen += batches_of(batches := iter(loader) if count != 0 else (), count)
            state = saved(loader.state_dict())
            del batches
        # `torch.distributed.checkpoint` refuses a checkpoint that lacks any key of today's.
        assert state.keys() == stop["state"].keys()
    assert seen == stop["rest"]
    with KINDS[kind](**WAYS["workers"]) as loader:
        loader.load_state_dict(state)
        later = joined(joined(batches_of(loader) for _ in range(4)))
    assert len({sample for sample in later if sample < 10_000}) == 30


def test_its_epoch_can_be_dealt_to_other_workers():
    stop = STOPS["mix with a length", "workers"]["midway"]
    (loader := KINDS["mix with a length"]()).load_state_dict(stop["state"])
    samples = joined(stop["before"] + batches_of(loader))
    large = [sample for sample in samples if sample < 10_000]
    assert len(samples) == 60 and len(set(large)) == len(large)
