"""What a worker sends with each batch does not grow with its shuffle buffer."""

import itertools
import pickle

import pytest
from loader_kit import flat
from stream_kit import saved, stream

import stoker
from stoker._engine import dispatcher

WRAPS = {
    "alone": lambda dataset: dataset,
    "mixed": lambda dataset: stoker.Mix([dataset], length=10**6),
    "mixed twice": lambda dataset: stoker.Mix([stoker.Mix([dataset])], length=10**6),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_only_the_first_report_is_large(load, monkeypatch, wrap):
    sizes, deserialize = [], dispatcher.deserialize

    def measured(*arguments):
        sizes.append(len(pickle.dumps(state := deserialize(*arguments))))
        return state

    monkeypatch.setattr(dispatcher, "deserialize", measured)
    dataset = WRAPS[wrap](stream([10**6], shuffle_buffer=50_000))
    list(itertools.islice(load(dataset, num_workers=1), 30))
    assert sizes[0] > 400_000 and 0 < max(sizes[1:]) < 2000


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_state_made_of_edits_resumes_exactly(load, wrap):
    def make():
        dataset = WRAPS[wrap](stream([900, 900, 700], shuffle_buffer=700))
        return load(dataset, num_workers=1, batch_size=20)

    batches, whole, states = iter(loader := make()), [], {}
    for taken in range(1, 126):
        whole += next(batches).tolist()
        if taken in (2, 60, 95):  # The last is while the buffer drains.
            states[taken] = saved(loader.state_dict())
    for taken, state in states.items():
        (resumed := make()).load_state_dict(state)
        assert flat(itertools.islice(resumed, 125 - taken)) == whole[20 * taken :]
