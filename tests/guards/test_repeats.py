import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from stoker._guards.cloned_generators import GeneratorWatch, RepeatedRandomness
from stoker._guards.repeats import STREAM_DIGESTS, RepeatedStream, SetEpochWatch, digest
from stoker._sampling.samplers import sharder


def reseed_numpy(rng, seed):
    rng.bit_generator.state = np.random.PCG64(seed).state


# name -> make, draw, reseed
GENERATORS = {
    "Generator": (lambda: np.random.default_rng(0), lambda rng: rng.random(), reseed_numpy),
    "RandomState": (lambda: np.random.RandomState(0), lambda g: g.rand(), lambda g, s: g.seed(s)),
    "Random": (lambda: random.Random(0), lambda rng: rng.random(), lambda g, s: g.seed(s)),
    "torch": (
        torch.Generator,
        lambda rng: torch.rand(1, generator=rng),
        lambda g, s: g.manual_seed(s),
    ),
}


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)


def said_about(dataset, load, workers=2, epochs=1):
    judge, said = RepeatedRandomness(), []
    for epoch in range(epochs):
        for worker in range(workers):
            clone = copy.deepcopy(dataset)
            watch = GeneratorWatch({"dataset": clone})
            for batch in range(10):
                load(clone, worker, batch)
                if evidence := watch.observe():
                    said.append(judge.add(worker, epoch, pickle.loads(pickle.dumps(evidence))))
    return [text for text in said if text]


@pytest.mark.parametrize("kind", GENERATORS)
def test_only_a_cloned_generator_in_use_is_reported(kind):
    make, draw, reseed = GENERATORS[kind]
    dataset = Holder(transform=Holder(steps=[Holder(), Holder(rng=make())]))

    def loading(seed):
        def load(data, worker, batch):
            rng = data.transform.steps[1].rng
            if seed(worker, batch) is not None:
                reseed(rng, seed(worker, batch))
            for _ in range(1 + worker):
                draw(rng)

        return load

    for workers, epochs in ((3, 2), (1, 2)):
        (text,) = said_about(dataset, loading(lambda worker, batch: None), workers, epochs)
        assert "dataset.transform.steps[1].rng" in text
    assert not said_about(dataset, lambda *_: None)
    assert not said_about(dataset, loading(lambda worker, batch: 2 * batch + worker))
    assert not said_about(dataset, loading(lambda w, batch: None if batch else w + 1), epochs=2)


class Shards(IterableDataset):
    def __init__(self):
        self.order, self.noise = random.Random(0), random.Random(1)

    def __iter__(self):
        return iter(())

    def next_shard(self):
        self.order.shuffle(list(range(9)))


def test_a_stream_may_share_its_shuffle_but_not_its_noise():
    assert not said_about(Shards(), lambda data, *_: data.next_shard())
    assert "dataset.noise" in said_about(Shards(), lambda data, *_: data.noise.random())[0]


def test_digests_follow_content():
    def item(n):
        return {"x": torch.full((3, 200, 200), n).permute(1, 2, 0), "t": ("é", np.float32(1))}

    assert digest(item(1)) == digest(item(1)) != digest(item(2))
    assert digest((1, object())) is None


@pytest.mark.parametrize(
    ("item", "repeated"),
    [
        (lambda worker, n: n, True),
        (lambda worker, n: (n + 7 * worker) % STREAM_DIGESTS, True),
        (lambda worker, n: 2 * n + worker, False),
        (lambda worker, n: 0, False),
        (lambda worker, n: n % 10, False),
        (lambda worker, n: object(), False),
    ],
)
def test_only_an_unsharded_stream_is_reported(item, repeated):
    judge = RepeatedStream()
    said = [judge.add(w, [digest(item(w, n)) for n in range(STREAM_DIGESTS)]) for w in range(3)]
    assert sum(map(bool, said)) == repeated


@pytest.mark.parametrize("excuse", [None, "set_epoch", "no shuffle", "no gradients"])
def test_a_missing_set_epoch_is_reported(excuse):
    sampler = DistributedSampler(range(8), 2, 0, shuffle=excuse != "no shuffle")
    watch, batches, said = SetEpochWatch(), BatchSampler(sampler, 2, False), 0
    assert watch.begin_epoch(sharder(batches)) is None  # A peek at one batch.
    with torch.set_grad_enabled(excuse != "no gradients"):
        for epoch in range(3):
            if excuse == "set_epoch":
                sampler.set_epoch(epoch)
            said += bool(watch.begin_epoch(sharder(batches)))
            watch.end_epoch()
    assert said == (excuse is None)
