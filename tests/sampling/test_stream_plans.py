"""Seeded plans of streams, ranks, workers, kills and resumes, in which no sample may go astray."""

import contextlib
import itertools
import os
import random
from collections import Counter

import pytest
import torch
from loader_kit import die, first_time, flat
from stream_kit import everything, joined, read, saved
from torch.utils.data import ConcatDataset, random_split

import stoker
from stoker._sampling import buffer_edits, shard_sizes

pytestmark = pytest.mark.filterwarnings(
    "ignore::stoker.StokerWarning", "ignore:This DataLoader will create"
)
SEEDS = range(6 * int(os.environ.get("PLAN_EFFORT", "1")))  # Raise it to try more plans.


def nested(shard):
    """The same samples as `read`, from a Stream of its own."""
    samples = list(read(shard))
    return stoker.Stream([samples[:3], samples[3:5], samples[5:]], iter)


class Fatal:
    """A `read` that kills the first worker to reach one sample."""

    def __init__(self, inner, sample, marker):
        self.inner, self.sample, self.marker, self.trainer = inner, sample, marker, os.getpid()

    def __call__(self, shard):
        for sample in self.inner(shard):
            if sample == self.sample and os.getpid() != self.trainer and first_time(self.marker):
                die()
            yield sample


class Plan:
    """Sources, and a job whose ranks are loaders in this process, each told its rank."""

    def __init__(self, seed, folder, monkeypatch):
        rng = self.rng = random.Random(seed)
        monkeypatch.setattr(buffer_edits, "_SENT_WHOLE", 2)
        monkeypatch.setenv("RANK", "5")  # The given ranks must overrule these.
        monkeypatch.setenv("WORLD_SIZE", "7")
        self.sizes = [
            [rng.randint(12, 40)] + [rng.choice([0, 1, 7, 30]) for _ in range(rng.randint(0, 4))]
            for _ in range(2)
        ]
        self.samples = [everything(sizes, 10 * n) for n, sizes in enumerate(self.sizes)]
        self.samples.append(list(range(20000, 20000 + rng.choice([2, 25, 90]))))
        self.buffers = [rng.choice([0, 0, 6, 50]) for _ in range(2)]
        self.weights = [rng.randint(1, 3) for _ in range(3)]
        self.read, self.folder = rng.choice([read, nested]), folder
        self.is_persistent = rng.random() < 0.3
        self.choose_layout()

    def choose_layout(self):
        self.world, self.workers = self.rng.randint(1, 3), self.rng.choice([0, 0, 1, 2, 3])

    def stream(self, number, rank, kills):
        reader = self.read
        if kills:
            reader = Fatal(reader, self.rng.choice(self.samples[number]), self.folder / "killed")
        shards = list(enumerate(self.sizes[number], 10 * number))
        options = {"shuffle_buffer": self.buffers[number], "rank": rank, "num_replicas": self.world}
        return stoker.Stream(shards, reader, **options)

    def mix(self, length):
        def make(rank, kills):
            sources = [self.stream(0, rank, kills), self.stream(1, rank, False), self.samples[2]]
            return stoker.Mix(sources, self.weights, length=length)

        return make

    @contextlib.contextmanager
    def loaders(self, make, states, kills=False):
        options = {"num_workers": self.workers}
        options["persistent_workers"] = self.is_persistent and self.workers > 0
        with contextlib.ExitStack() as stack:
            loaders = []
            for rank in range(self.world):
                loaders.append(stoker.DataLoader(make(rank, kills), 3, **options))
                stack.enter_context(loaders[-1]).load_state_dict(states[rank % len(states)])
            yield loaders

    def run(self, make, epochs, stops, changes_layout):
        """Each epoch's samples, step by step over all ranks, and stopped `stops` times."""
        seen, states = [[]], [{}]
        for run in range(stops + 1):
            budget = self.rng.randint(1, 14) if run < stops else -1
            with self.loaders(make, states, kills=stops > 0) as loaders:
                while budget and len(seen) <= epochs:
                    steps = itertools.zip_longest(*loaders)
                    for step in steps:
                        seen[-1] += flat(batch for batch in step if batch is not None)
                        # A state is for a step that all ranks have made.
                        budget -= budget > 0 and all(batch is not None for batch in step)
                        if not budget and self.goes_on(loaders, make):
                            break
                        budget = budget or 1
                    else:
                        seen.append([])
                        budget = 0 if budget > 0 and self.rng.random() < 0.5 else budget
                states = [saved(loader.state_dict()) for loader in loaders]
            states = states[:1] if changes_layout or self.rng.random() < 0.5 else states
            if changes_layout:
                self.choose_layout()
        return seen[:epochs]

    def goes_on(self, loaders, make):
        """Whether every rank has more in this epoch. Otherwise its state means the next one."""
        for rank, loader in enumerate(loaders):
            with stoker.DataLoader(make(rank, False), 3, num_workers=self.workers) as twin:
                twin.load_state_dict(state := loader.state_dict())
                next(batches := iter(twin), None)
                if not state["midway"] or twin.state_dict()["epoch"] != state["epoch"]:
                    return False
                del batches
        return True


@pytest.fixture
def plan(request, tmp_path, monkeypatch):
    return lambda: Plan(request.node.callspec.params["seed"], tmp_path, monkeypatch)


def assert_even(plan, epochs, slack):
    """No sample of a source is more than `slack` laps ahead of another."""
    counts = Counter(joined(epochs))
    assert counts.keys() <= set(joined(plan.samples))
    for samples in plan.samples:
        own = [counts[sample] for sample in samples]
        assert max(own) - min(own) <= slack, own


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", SEEDS)
def test_a_stream_gives_every_sample_once_an_epoch(plan, seed):
    plan = plan()
    epochs = plan.run(lambda rank, kills: plan.stream(0, rank, kills), 2, 3, changes_layout=True)
    assert [sorted(epoch) for epoch in epochs] == [plan.samples[0]] * 2


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", SEEDS)
def test_kills_and_resumes_change_no_epoch_of_a_mix(plan, seed):
    plan = plan()
    make = plan.mix(plan.rng.choice([None, 36, 90]))
    assert plan.run(make, 4, 4, False) == plan.run(make, 4, 0, False)


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", SEEDS)
def test_a_mix_goes_through_its_sources_evenly_in_any_chain_of_layouts(plan, seed):
    plan = plan()
    epochs = plan.run(plan.mix(plan.rng.choice([36, 90])), 6, 4, changes_layout=True)
    plan.samples = [one for one in plan.samples if len(one) > 2]  # Fewer samples than readers.
    assert_even(plan, [[n for n in joined(epochs) if n in joined(plan.samples)]], slack=2)
    counts = Counter(joined(epochs))
    for samples in plan.samples:
        total, laps = sum(counts[n] for n in samples), min(counts[n] for n in samples)
        assert laps >= (total - 27) // len(samples)  # Each of 9 readers may be 3 samples off.


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", SEEDS)
def test_without_a_length_an_epoch_lasts_until_a_whole_source_has_run_out(plan, seed):
    plan = plan()
    plan.samples[2] = list(range(20000, 20400))
    plan.sizes = [[3 * size for size in sizes] for sizes in plan.sizes]
    plan.samples[:2] = [everything(sizes, 10 * n) for n, sizes in enumerate(plan.sizes)]
    first, *later = epochs = plan.run(plan.mix(None), 3, 2, changes_layout=True)
    assert len(set(first)) == len(first)
    pairs = zip(plan.samples, plan.weights, strict=True)
    length = min(len(samples) / weight for samples, weight in pairs) * sum(plan.weights)
    assert all(abs(len(epoch) - length) <= 0.1 * length + 45 for epoch in (first, *later))
    assert_even(plan, epochs, slack=2)


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_source_too_large_to_count_is_still_read_whole(plan, seed, monkeypatch):
    plan = plan()
    monkeypatch.setattr(shard_sizes, "_MOST_BYTES", 0)
    counts = Counter(joined(plan.run(plan.mix(900), 3, 3, changes_layout=True)))
    assert counts.keys() == set(joined(plan.samples))


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", SEEDS)
def test_the_parts_of_a_split_mix_cover_its_sources_and_stay_apart(seed):
    rng = random.Random(seed)
    inner = stoker.Mix([range(100, 140), range(200, 210)], [1, 1], length=20)
    sources = [range(rng.randint(20, 45)), inner if seed % 2 else range(100, 110)]
    mix = stoker.Mix(sources, [1, 1], length=20)
    parts = random_split(mix, [13, 7], torch.Generator().manual_seed(seed))
    parts[1] = ConcatDataset([[-1], parts[1]])

    def epochs(part, stop):
        seen, state = [], {}
        for steps in (stop, None):
            options = {"num_workers": rng.choice([0, 2]), "generator": torch.Generator()}
            with stoker.DataLoader(part, 2, shuffle=True, **options) as loader:
                loader.load_state_dict(state)
                batches = itertools.chain.from_iterable(itertools.repeat(loader))
                total = 8 * len(loader)
                seen += itertools.islice(batches, total - len(seen) if steps is None else steps)
                state = saved(loader.state_dict())
        return flat(seen)

    train, held_out = (epochs(part, rng.randint(1, 25)) for part in parts)
    assert train == epochs(parts[0], 0)
    assert not set(train) & set(held_out)
    expected = [*sources[0], *([*range(100, 140), *range(200, 210)] if seed % 2 else sources[1])]
    assert {*train, *held_out} == {-1, *expected}
