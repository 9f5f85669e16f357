"""Promise 2: a sample's random draws do not depend on the workers."""

import functools
import random

import numpy as np
import pytest
import torch
from loader_kit import MB, Calls, assert_same, everywhere, flat, under
from torch.utils import data

from stoker._native import native
from stoker._rng import generators, twisters
from stoker._worker.seeding import Seeder


def draws(_index=None):
    return torch.tensor([torch.rand((), dtype=float), np.random.random(), random.random()])


def gaussians(_index):
    """These generators keep a spare value between calls, which reseeding has to drop."""
    return torch.tensor([torch.randn((), dtype=float), np.random.normal(), random.gauss(0, 1)])


def collate_with_draws(samples):
    return torch.stack([*samples, draws()])


def reseed(worker):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(1234 + worker)


class DrawsPerBatch(Calls):
    def __getitems__(self, indices):
        return [draws() for _ in indices]


class DrawingStream(data.IterableDataset):
    def __iter__(self):
        return ((draws(), torch.initial_seed(), data.get_worker_info().seed) for _ in range(5))


def epoch(loader, seed=0):
    torch.manual_seed(seed)
    return torch.cat(list(loader))


def assert_all_differ(values):
    assert len(values.unique()) == values.numel()


@everywhere
@pytest.mark.many_cases
def test_draws_do_not_depend_on_worker_count_or_start_method(load):
    dataset = Calls(draws, 48)
    expected = epoch(type(load(dataset))(dataset, 4, shuffle=True, num_workers=1))
    assert_all_differ(expected)
    assert_same(epoch(load(dataset, shuffle=True, num_workers=3)), expected)


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Calls(gaussians), {}),
        (Calls(draws), {"batch_size": None}),
        (Calls(draws), {"collate_fn": collate_with_draws}),
        (Calls(draws, 2000), {"batch_size": 1}),
        (DrawsPerBatch(None), {}),
        (data.Subset(Calls(draws), range(0, 32, 2)), {}),
        (data.ConcatDataset([Calls(draws), Calls(gaussians)]), {}),
    ],
    ids=["gaussian", "unbatched", "collate", "tiny", "getitems", "subset", "concat"],
)
@pytest.mark.many_cases
def test_every_way_of_fetching_repeats(load, dataset, options):
    one = epoch(load(dataset, num_workers=1, **options))
    assert_all_differ(one)
    assert_same(epoch(load(dataset, num_workers=3, prefetch_factor=1, **options)), one)


def test_a_sample_that_only_sometimes_draws_repeats(load):
    dataset = Calls(lambda index: draws() if index % 97 == 96 else torch.zeros(3).double(), 1000)
    assert_same(epoch(load(dataset, num_workers=3)), epoch(load(dataset, num_workers=1)))


def test_a_split_batch_draws_what_a_whole_one_draws(load):
    def first_draws(width, workers):
        torch.manual_seed(0)
        dataset = Calls(lambda _: (torch.zeros(width, dtype=torch.uint8), draws()), 24)
        return [batch[1] for batch in load(dataset, batch_size=8, num_workers=workers)]

    assert_same(first_draws(3 * MB, 3), first_draws(1, 1))


@pytest.mark.parametrize("persistent", [False, True])
def test_draws_differ_between_epochs_seeds_and_visits_to_one_index(load, persistent):
    def two_epochs(seed, workers):
        torch.manual_seed(seed)
        options = {"sampler": [3] * 16, "persistent_workers": persistent, "num_workers": workers}
        loader = load(Calls(draws), **options)
        return torch.cat([*loader, *loader])

    assert_all_differ(torch.cat([two_epochs(0, 2), two_epochs(1, 2)]))
    assert_same(two_epochs(0, 2), two_epochs(0, 1))


def test_ranks_that_share_a_seed_draw_differently_for_their_own_indices(load):
    ranks = [epoch(load(Calls(draws), sampler=range(rank, 32, 2))) for rank in (0, 1)]
    assert_all_differ(torch.cat(ranks))


def test_draws_are_uniform_and_uncorrelated(load):
    values = epoch(load(Calls(draws, 4000), batch_size=100)).numpy()
    assert np.abs(np.sort(values, axis=0) - np.linspace(0, 1, 4000)[:, None]).max() < 0.04
    with_the_next_sample = np.hstack([values[:-1], values[1:]])
    assert np.abs(np.corrcoef(with_the_next_sample.T) - np.eye(6)).max() < 0.08


@under("fork", "spawn")
def test_seeds_from_worker_init_fn_stay_in_force(load):
    seeds = flat(load(Calls(lambda _: torch.initial_seed(), 16), worker_init_fn=reseed))
    assert seeds == ([1234] * 4 + [1235] * 4) * 2
    loader = load(Calls(draws), worker_init_fn=reseed)
    assert_all_differ(epoch(loader))
    assert_same(epoch(loader), epoch(loader))


@pytest.mark.parametrize("column", range(3), ids=["torch", "numpy", "random"])
def test_a_rank_mixed_in_by_worker_init_fn_changes_the_draws(load, column):
    def init(rank):
        return lambda worker: (torch.manual_seed, np.random.seed, random.seed)[column](
            100 * rank + worker
        )

    ranks = [epoch(load(Calls(draws), worker_init_fn=init(rank)))[:, column] for rank in (0, 1)]
    assert_all_differ(torch.cat(ranks))


@everywhere
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.many_cases
def test_streams_are_seeded_exactly_as_stock_seeds_them(load, persistent):
    def two_epochs(make):
        torch.manual_seed(7)
        loader = make(DrawingStream(), batch_size=2, num_workers=2, persistent_workers=persistent)
        return [list(loader), list(loader)]

    assert_same(two_epochs(load), two_epochs(data.DataLoader))


def test_worker_init_fn_sees_stocks_seeds(load):
    def seen(make):
        def init(_worker):
            info = data.get_worker_info()
            kept = draws(), info.seed, torch.initial_seed()
            info.dataset.function = lambda _: kept

        torch.manual_seed(3)
        return list(make(Calls(None, 2), batch_size=1, num_workers=2, worker_init_fn=init))

    assert_same(
        seen(load), seen(functools.partial(data.DataLoader, multiprocessing_context="fork"))
    )


def test_without_workers_samples_draw_from_the_trainers_generators(load):
    def run(make):
        reseed(0)
        return [*make(Calls(draws), batch_size=4, shuffle=True, num_workers=0), draws()]

    assert_same(run(load), run(data.DataLoader))


@pytest.mark.parametrize("draw", [lambda: torch.rand(624)[0].item(), np.random.rand, random.random])
@pytest.mark.many_cases
def test_a_rare_draw_does_not_depend_on_the_worker_count(load, draw):
    dataset = Calls(lambda index: draw() if index % 331 == 330 else -1.0, 1000)
    runs = []
    for workers in (1, 3, 8):
        torch.manual_seed(0)
        runs.append([value for value in flat(load(dataset, num_workers=workers)) if value >= 0])
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 3


def test_the_initial_seed_stays_the_workers(load):
    dataset = Calls(lambda _: torch.initial_seed() == torch.utils.data.get_worker_info().seed, 400)
    assert all(flat(load(dataset)))


def test_a_state_outlasts_an_iter_that_raises(load):
    loader = load(range(32))
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    loader.device = "cuda:99"
    with pytest.raises(RuntimeError):
        iter(loader)
    loader.device = None
    assert flat(loader) == list(range(4, 32))


class ReadsOn(data.Dataset):
    """Each call takes the next record, and a late one is the first to draw."""

    def __init__(self, draw):
        self.draw, self.records = draw, iter(range(300))

    def __len__(self):
        return 300

    def __getitem__(self, index):
        record = next(self.records)
        if index >= 200:
            self.draw()
        if index == 200:
            raise OSError("unreadable")
        return record


@pytest.mark.parametrize("draw", [lambda: torch.rand(1), np.random.rand, random.random])
def test_each_sample_is_loaded_once(load, reports, draw):
    records = flat(load(ReadsOn(draw), num_workers=1, on_error="skip"))
    assert records == [*range(200), *range(201, 300)]


@pytest.fixture
def seeded():
    """What a function returns for each of some samples, seeded as in a worker."""

    def run(function, count, key=lambda position: position):
        torch.manual_seed(2**40 + 1)
        seeder = Seeder(5, None)
        return [seeder.load(function, position, key(position)) for position in range(count)]

    with generators.preserved(generators.GLOBALS):
        yield run


@pytest.mark.parametrize("draw", [lambda: torch.rand((), dtype=float).item(), np.random.rand])
@pytest.mark.slow
def test_seeds_have_more_than_32_bits(seeded, draw):
    """With 32, there would be seven pairs of equal draws."""
    assert len(set(seeded(lambda _: draw(), 250_000))) == 250_000


def test_every_bit_of_a_samples_first_draws_is_fair_and_independent(seeded):
    def words(_):
        ours = torch.randint(2**31, (2,)).tolist()
        return [*ours, *np.random.randint(2**31, size=2), *map(random.getrandbits, [31, 31])]

    drawn = np.array(seeded(words, 10_000, key=lambda position: 7))
    bits = (drawn[:, :, None] >> np.arange(31) & 1).reshape(len(drawn), -1)
    assert np.abs(bits.mean(0) - 0.5).max() < 0.025
    with_the_next_sample = np.corrcoef(np.hstack([bits[:-1], bits[1:]]).T)
    assert np.abs(with_the_next_sample - np.eye(2 * bits.shape[1])).max() < 0.055


def leaves_something_behind(index):
    drawn = [torch.randn(1).item(), *gaussians(index).tolist()]
    assert torch.initial_seed() == 2**40 + 1
    if index % 3 == 0:  # Whole turns of each twister, and then a draw that holds another back.
        torch.rand(624), np.random.rand(312), random.getrandbits(32 * 624)
    elif index % 3 == 1:
        reseed(0)
    return drawn


def test_a_sample_leaves_nothing_to_the_next(seeded):
    alone = []
    for n in range(9):
        torch.manual_seed(2**40 + 1)
        alone.append(Seeder(5, None).load(leaves_something_behind, n, n))
    assert seeded(leaves_something_behind, 9) == alone
    assert_all_differ(torch.tensor(alone, dtype=float))


def test_draws_do_not_depend_on_the_native_core_or_on_torchs_layout(seeded, monkeypatch):
    def run():
        keys = [0, -3, 2**70, "a", (1, 2), np.int64(9)]
        return seeded(lambda _: leaves_something_behind(0), len(keys), keys.__getitem__)

    expected = run()
    if core := native.core():
        try:
            core.stoker_dispatch(False)
            assert run() == expected
        finally:
            core.stoker_dispatch(True)
    monkeypatch.setattr(native, "core", lambda: None)
    assert run() == expected
    monkeypatch.setattr(twisters, "twister_address", lambda generator: 0)
    assert run() == expected


@pytest.mark.skipif(not hasattr(np.random, "set_bit_generator"), reason="needs numpy 1.24")
def test_another_engine_behind_numpys_generator_is_seeded_too(seeded):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        runs = [seeded(lambda _: np.random.rand(), 50) for _ in range(2)]
    finally:
        np.random.set_bit_generator(before)
    assert runs[0] == runs[1] and len(set(runs[0])) == 50


def test_a_state_that_a_sample_saves_can_be_restored(seeded):
    def twice(_):
        with generators.preserved(generators.GLOBALS):
            first = draws()
        return torch.equal(first, draws())

    assert all(seeded(twice, 3))
