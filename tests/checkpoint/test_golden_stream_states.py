"""The states of streams and of `Buckets` that commit 833a11e wrote lead to the same batches."""

import sys
from pathlib import Path

import golden_states
import pytest
from golden_stream_states import KINDS, WAYS, batches_of
from stream_kit import on_ranks

STOPS = golden_states.read(Path(__file__).with_name("stream_states_833a11e.pt.xz"))
PLACES = ("midway", "between")


def resumed(kind, way, stop):
    with KINDS[kind](**WAYS[way]) as loader:
        loader.load_state_dict(stop["state"])
        return batches_of(loader)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("kind", "way"), STOPS["alone"])
def test_a_released_state_gives_the_batches_that_followed_it(kind, way, place):
    stop = STOPS["alone"][kind, way][place]
    assert resumed(kind, way, stop) == stop["rest"] != []


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_released_states_of_two_ranks_do_too():
    def each(rank, said):
        stops = STOPS["ranks"][rank]
        return [resumed(kind, "no workers", stops[kind][at]) for kind in KINDS for at in PLACES]

    expected = [
        [own[kind][at]["rest"] for kind in KINDS for at in PLACES] for own in STOPS["ranks"]
    ]
    assert on_ranks(2, each) == expected
