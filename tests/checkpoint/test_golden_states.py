"""States that a released commit wrote still lead to the same samples."""

from pathlib import Path

import golden_states
import many_kit as kit
import pytest
from loader_kinds import KINDS, whole_numbers

STOPS = golden_states.read(Path(__file__).with_name("states_9138bd9.pt.xz"))


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize(("kind", "way"), STOPS)
@pytest.mark.many_cases
def test_a_released_state_gives_the_rest_of_its_epoch(kind, way):
    stop = STOPS[kind, way]
    with KINDS[kind](**golden_states.WAYS[way]) as loader:
        loader.load_state_dict(stop["state"])
        assert whole_numbers(kit.take(loader, None)) == stop["rest"] != []
