"""A cache never serves another dataset's samples, nor one frozen draw of an augmentation."""

import concurrent.futures
import linecache
import os
import pathlib
import pickle
import random
import subprocess
import sys
import time
import types

import numpy as np
import pytest
import torch
from sample_kit import Logged
from torch.utils.data import ConcatDataset, Dataset, Subset

import stoker
from stoker._datasets.fingerprint import code_digest, draw_watch
from stoker._rng import twisters
from stoker._rng.generators import globals_preserved

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
MODULE_GENERATOR = np.random.default_rng(0)


class Drawing(Dataset):
    def __init__(self, draw, where=range(50), pause=0.0):
        self.draw, self.where, self.pause = draw, where, pause

    def __len__(self):
        return 50

    def __getitem__(self, index):
        time.sleep(self.pause)
        return self.draw() if index in self.where else 0.0


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()).item(),
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda: MODULE_GENERATOR.random(),
        lambda: np.random.default_rng().random(),
        lambda generator=torch.Generator(): torch.rand((), generator=generator).item(),  # noqa: B008
        random.Random(0).random,
    ],
)
def test_a_random_dataset_is_noticed_and_not_frozen(draw):
    state = torch.get_rng_state(), random.getstate()
    with pytest.warns(stoker.StokerWarning, match="random.*transform="):
        dataset = stoker.cached(Drawing(draw))
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()
    assert len({dataset[3] for _ in range(4)}) == 4


@pytest.mark.parametrize("knows_torch", [True, False])
def test_every_draw_moves_a_generator_and_a_restored_state_does_not(monkeypatch, knows_torch):
    if not knows_torch:
        monkeypatch.setattr(twisters, "twister_address", lambda generator: 0)
    generators = draw_watch.DrawWatch([])
    for name, draw in [
        *[("torch", lambda: torch.randn(1))] * 2,  # The second was held back by the first.
        ("torch", lambda: torch.randint(9, (624,))),  # a whole turn of the twister
        ("numpy.random", lambda: np.random.rand(312)),
        ("random", lambda: random.getrandbits(32 * 624)),
    ] * 3:
        before = generators.states()
        with globals_preserved():
            draw()
        assert not generators.moved_since(before)
        draw()
        assert generators.moved_since(before) == {name}


def test_a_draw_that_rarely_shows_is_noticed():
    own = np.random.default_rng(0)
    with pytest.warns(stoker.StokerWarning, match="its own Generator"):
        stoker.cached(Drawing(lambda: own.random() < 1e-9))


@pytest.mark.parametrize("threads", [0, 4])
def test_only_the_samples_that_draw_stay_uncached(threads):
    dataset = stoker.cached(Drawing(random.random, where=[3], pause=0.001))
    with pytest.warns(stoker.StokerWarning, match="for some samples"):
        if threads:
            with concurrent.futures.ThreadPoolExecutor(threads) as pool:
                list(pool.map(dataset.__getitem__, range(50)))
        else:
            list(dataset)
    assert dataset[3] != dataset[3]
    assert dataset._stoker_batch([n for n in range(50) if n != 3]).tolist() == [0.0] * 49


def test_other_threads_draws_are_not_blamed_on_the_dataset():
    dataset = stoker.cached(Drawing(float, pause=0.002))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: dataset[index] + random.random(), range(50)))
    assert dataset._stoker_batch(range(50)) is not NotImplemented


def test_a_dataset_that_seeds_itself_is_cached():
    dataset = stoker.cached(Drawing(lambda: np.random.seed(4) or np.random.rand()))
    assert len(set(dataset)) == 1 and dataset._stoker_batch(range(50)) is not NotImplemented


def test_a_sample_that_changes_retires_the_cache(tmp_path):
    rows = list(range(10))
    dataset = stoker.cached(rows, tmp_path)
    assert dataset[2] == 2
    rows[:] = range(10, 20)
    with pytest.warns(stoker.StokerWarning, match="two different values for sample 9"):
        assert dataset[9] == 19
    assert list(dataset) == rows
    with pytest.warns(stoker.StokerWarning, match="given up"):
        assert list(stoker.cached(rows, tmp_path)) == rows


def test_a_change_of_length_ends_the_cache():
    rows = [1, 2]
    dataset = stoker.cached(rows)
    assert list(dataset) == [1, 2]
    rows.insert(0, 0)
    with pytest.warns(stoker.StokerWarning, match="changed its length"):
        assert len(dataset) == 3
    assert list(dataset) == [0, 1, 2]


class Scale:
    factor = 1

    def __call__(self, value):
        return value * self.factor


class Adjustable(Logged):
    def __init__(self, log):
        super().__init__(log)
        self.table, self.transform = np.arange(40), Scale()
        self.calls, self.history, self.note = 0, [], ""

    def sample(self, index):
        self.calls += 1
        self.history.append(index)
        if index == 2:  # not among the samples compared
            self.oddity = object()
        return self.transform(int(self.table[index])) + self.offset


@pytest.mark.parametrize(
    ("name", "value"),
    [("offset", 5), ("table", np.ones(40)), ("transform", lambda x: -x), ("factor", 2)],
)
def test_a_setting_that_changes_the_samples_is_noticed(tmp_path, name, value):
    source = Adjustable(tmp_path / "log")
    dataset, owner = stoker.cached(source), source.transform if name == "factor" else source
    source.check(dataset)
    before = getattr(owner, name)
    setattr(owner, name, value)
    with pytest.warns(stoker.StokerWarning, match=f"attribute '{name}' changed"):
        assert dataset[3] == source[3] != 3
    source.check(dataset)
    assert dataset._stoker_batch([3]) is NotImplemented
    setattr(owner, name, before)
    assert dataset._stoker_batch([3, 2]).tolist() == [3, 2]


def test_workers_and_copies_notice_a_changed_setting(tmp_path):
    source = Adjustable(tmp_path / "log")
    dataset = stoker.cached(source)
    loader = stoker.DataLoader(Subset(dataset, range(40)), 8, num_workers=2)
    assert torch.cat(list(loader)).tolist() == list(range(40))
    source.offset = 100
    with pytest.warns(stoker.StokerWarning, match="'offset' changed"):
        assert torch.cat(list(loader)).tolist() == list(range(100, 140))
        assert pickle.loads(pickle.dumps(dataset))[3] == 103


def test_counters_cost_no_reads_and_a_harmless_change_costs_few(tmp_path):
    source = Adjustable(tmp_path / "log")
    dataset = stoker.cached(source)
    source.reads()
    source.check(dataset)
    assert source.reads() == list(range(40))
    source.calls, source.history = 0, []
    source.check(dataset)
    assert source.reads() == []
    source.note = "second epoch"
    source.check(dataset)
    assert 0 < len(source.reads()) <= 8


@pytest.mark.parametrize(
    ("change", "reason"), [({"length": 41}, "length was 40"), ({"offset": 1}, "sample 0")]
)
def test_another_dataset_gets_a_new_cache_and_the_first_keeps_its_own(tmp_path, change, reason):
    first, second = Logged(tmp_path / "log"), Logged(tmp_path / "log", **change)
    old = stoker.cached(first, tmp_path / "cache")
    first.check(old)
    with pytest.warns(stoker.StokerWarning, match=f"stale.*{reason}"):
        new = stoker.cached(second, tmp_path / "cache")
    second.check(new)
    first.check(old)


def test_two_folds_that_differ_in_one_sample_are_told_apart(tmp_path):
    rows, fold = list(range(200)), list(range(100))
    list(stoker.cached(Subset(rows, fold), tmp_path))
    with pytest.warns(stoker.StokerWarning, match="stale"):
        assert stoker.cached(Subset(rows, [0, 150, *fold[2:]]), tmp_path)[1] == 150


CODE = """
def helper(index):
    return {value} if index == 2 else index in {{"a", "b", "c"}}

class Rows:
    def __len__(self):
        return 100
    def __getitem__(self, index):
        return {{"value": helper(index), "tags": {{"x", "y", "z"}}}}
"""


def rows(text):
    namespace = {"__name__": "edited"}
    exec(text, namespace)
    return namespace["Rows"]()


def test_an_edit_to_a_helper_is_noticed_and_a_comment_is_not(tmp_path):
    assert stoker.cached(rows(CODE.format(value=7)), tmp_path)[2]["value"] == 7
    stoker.cached(rows("# a comment\n\n" + CODE.format(value=7)), tmp_path)
    with pytest.warns(stoker.StokerWarning, match="its code"):
        assert stoker.cached(rows(CODE.format(value=8)), tmp_path)[2]["value"] == 8


def test_another_interpreter_recognises_the_dataset(tmp_path):
    text = CODE.format(value=7)
    script = f"{text}\nimport stoker, sys\nstoker.cached(Rows(), sys.argv[1])[2]"
    environment = {**os.environ, "PYTHONHASHSEED": "12345"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
    assert stoker.cached(rows(text), tmp_path)._home.store.get([2])


@pytest.fixture
def module(tmp_path):
    """Writes a file, and returns the `Rows` that it defines."""

    def load(text):
        file = tmp_path / "rows.py"
        file.write_text(text)
        linecache.clearcache()
        return rows(compile(text, str(file), "exec"))

    return load


def upgrade_python(monkeypatch):
    """From here on there is another version, and all bytecode is another."""
    describe = code_digest.describe_bytecode
    monkeypatch.setattr(code_digest, "describe_bytecode", lambda code: describe(code) + "new")
    monkeypatch.setattr(
        code_digest, "sys", types.SimpleNamespace(version_info=(3, 99, 0), flags=sys.flags)
    )


def store(dataset, folder):
    cache = stoker.cached(dataset, folder / "cache")
    assert [cache[n] for n in range(len(dataset))] == [dataset[n] for n in range(len(dataset))]
    stoker.pack(dataset, folder / "pack", num_workers=0)


def assert_recognised(dataset, folder):
    assert stoker.cached(dataset, folder / "cache")._home.store.get(list(range(len(dataset))))
    assert stoker.pack(dataset, folder / "pack")[2] == dataset[2]


def assert_told_apart(dataset, folder):
    with pytest.warns(stoker.StokerWarning, match="stale.*its code"):
        assert stoker.cached(dataset, folder / "cache")[2] == dataset[2]
    with pytest.raises(stoker.StokerError, match="another dataset"):
        stoker.pack(dataset, folder / "pack")


def test_another_python_tells_an_edit_from_a_comment(module, tmp_path, monkeypatch):
    text = CODE.replace("100", "300")
    store(module(text.format(value=7)), tmp_path)
    upgrade_python(monkeypatch)
    assert_recognised(module("# a comment\n\n" + text.format(value="(7)")), tmp_path)
    assert_told_apart(module(text.format(value=8)), tmp_path)


def test_a_file_edited_after_its_import_does_not_speak_for_the_code(module, tmp_path, monkeypatch):
    old, new = module(CODE.format(value=7)), module(CODE.format(value=8))
    store(old, tmp_path)
    upgrade_python(monkeypatch)
    assert_told_apart(new, tmp_path)


def test_without_source_another_python_compares_samples_and_says_so(tmp_path, monkeypatch):
    dataset = rows(CODE.format(value=7).replace("100", "300"))
    store(dataset, tmp_path)
    upgrade_python(monkeypatch)
    with pytest.warns(stoker.StokerWarning, match="all 256 samples that were compared") as caught:
        assert_recognised(dataset, tmp_path)
    assert len(caught) == 2
    stoker.cached(dataset, tmp_path / "cache")  # It now has this Python's digest.


def test_the_code_of_stoker_and_torch_does_not_count(tmp_path, monkeypatch):
    dataset = Subset(ConcatDataset([stoker.Mix([stoker.Records(range(400))])]), range(300))
    store(dataset, tmp_path)
    for kind in (Subset, ConcatDataset, stoker.Mix, stoker.Records):

        def upgraded(self, index, getter=kind.__getitem__):
            return getter(self, index)

        upgraded.__module__ = kind.__module__
        monkeypatch.setattr(kind, "__getitem__", upgraded)
    assert_recognised(dataset, tmp_path)


def test_a_sample_whose_pickle_has_changed_is_still_the_same(tmp_path, monkeypatch):
    paths = [pathlib.PurePosixPath("a", str(n)) for n in range(9)]
    list(stoker.cached(paths, tmp_path))
    monkeypatch.setattr(type(paths[0]), "__reduce__", lambda path: (type(path), (str(path), "")))
    assert stoker.cached(paths, tmp_path)._home.store.get(list(range(9)))
