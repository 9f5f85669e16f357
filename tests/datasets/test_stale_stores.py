"""A cache or a pack never outlives the data and the files that its samples were made from."""

import argparse
import collections
import dataclasses
import functools
import importlib
import json
import os
import pickle
import shutil
import sqlite3
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import stream_kit
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

import stoker
from stoker._datasets.caches import cached as cached_module

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it relies on /proc")
COUNT, WRONG = 80, 5  # The trial reads never touch that sample.
READS = []


class Rows(Dataset):
    def __init__(self, read, data=None):
        self.read, self.data, self.calls = read, data, 0

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        READS.append(index)
        self.calls += 1
        return int(self.read(self, index))


def labels(value):
    return [value if index == WRONG else index % 3 for index in range(COUNT)]


def library(name):
    return importlib.import_module(name)


def whole(dataset):
    return [dataset[index] for index in range(len(dataset))]


def from_cache(make, folder):
    """The samples, and those that were read for them after the cache was opened."""
    dataset = stoker.cached(make(), folder / "cache")
    READS.clear()
    return whole(dataset), READS[:]


def assert_follows(make, correct, folder, cause, is_local=False):
    """Both stores serve until `correct` is called, and never give the old label after it."""
    assert from_cache(make, folder)[0] == labels(7)
    assert whole(stoker.pack(make(), folder / "pack", num_workers=0)) == labels(7)
    assert from_cache(make, folder) == (labels(7), [])
    dataset = make()
    READS.clear()
    stoker.pack(dataset, folder / "pack")
    assert len(READS) <= 8
    correct()
    with pytest.raises(stoker.StokerError, match=f"{cause}.* changed, and sample {WRONG} differs"):
        stoker.pack(make(), folder / "pack", num_workers=0)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", stoker.StokerWarning)
        samples, read = from_cache(make, folder)
    assert samples == labels(8)
    assert (read, len(said)) == (([WRONG], 0) if is_local else (list(range(COUNT)), 1))
    assert from_cache(make, folder) == (labels(8), [])


@dataclasses.dataclass(slots=True)
class Record:
    label: int
    owner: object = None


def in_a_circle(values):
    records = list(map(Record, values))
    for record in records:
        record.owner = records
    return records


def at(self, index):
    return self.data[index]


def note_and_read(self, index):
    self.data[index]["seen"] = True
    return self.data[index]["label"]


HOLDERS = {
    "list": (list, at),
    "dict": (lambda values: dict(enumerate(values)), at),
    "array": (np.array, at),
    "object array": (lambda values: np.array(values, object), at),
    "structured": (
        lambda values: np.array([(one, "a") for one in values], "i4,O"),
        lambda self, index: self.data[index][0],
    ),
    "tensor": (lambda values: torch.tensor(values).bfloat16(), at),
    "sparse": (lambda values: torch.tensor(values).to_sparse(), at),
    "series": (lambda values: pd.Series(map(str, values), dtype="category"), at),
    "pandas": (
        lambda values: pd.DataFrame({"label": values, "name": "x"}),
        lambda self, index: self.data.label[index],
    ),
    "polars": (
        lambda values: library("polars").DataFrame({"label": values}),
        lambda self, index: self.data["label"][index],
    ),
    "arrow": (
        lambda values: pa.table({"label": values}),
        lambda self, index: self.data["label"][index].as_py(),
    ),
    "hugging face": (
        lambda values: library("datasets").Dataset.from_dict({"label": values}),
        lambda self, index: self.data[index]["label"],
    ),
    "records in a circle": (in_a_circle, lambda self, index: self.data[index].label),
    "records that reading marks": (lambda values: [{"label": v} for v in values], note_and_read),
    "sets": (lambda values: [{str(v)} for v in values], lambda self, n: min(self.data[n])),
    "stoker.Records": (stoker.Records, at),
    "stoker.Windows": (lambda values: stoker.Windows(np.array(values), 1), at),
    "user dict": (lambda values: collections.UserDict(enumerate(values)), at),
    "options": (
        lambda values: argparse.Namespace(fix=values[WRONG]),
        lambda self, index: labels(self.data.fix)[index],
    ),
    "closure": (lambda values: lambda index: values[index], lambda self, n: self.data(n)),
    "memoised": (lambda values: functools.cache(lambda n: values[n]), lambda self, n: self.data(n)),
    "bound method": (lambda values: dict(enumerate(values)).get, lambda self, n: self.data(n)),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_label_that_the_dataset_holds(tmp_path, kind):
    (hold, read), values = HOLDERS[kind], labels(7)
    make = lambda: Rows(read, hold(list(values)))  # noqa: E731
    assert_follows(make, lambda: values.__setitem__(WRONG, 8), tmp_path, "")


LABELS = labels(7)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: Subset(rows, range(COUNT)),
        lambda rows: ConcatDataset([Subset(rows, [index]) for index in range(COUNT)]),
        lambda rows: stoker.Mix([rows]),
        stoker.cached,
    ],
)
@pytest.mark.parametrize("place", ["attribute", "global", "file"])
def test_a_label_behind_wrappers(tmp_path, monkeypatch, wrap, place):
    def correct(value=8):
        monkeypatch.setitem(globals(), "LABELS", labels(value))
        (tmp_path / f"{WRONG}.txt").write_text(str(value))

    for index, value in enumerate(labels(7)):
        (tmp_path / f"{index}.txt").write_text(str(value))
    make = {
        "attribute": lambda: Rows(at, list(LABELS)),
        "global": lambda: Rows(lambda self, index: LABELS[index]),
        "file": lambda: Rows(lambda self, n: (self.data / f"{n}.txt").read_text(), tmp_path),
    }[place]
    cause = {"attribute": r"\.data|datasets", "global": "LABELS", "file": "5.txt"}[place]
    assert_follows(lambda: wrap(make()), correct, tmp_path, f"({cause})", place == "file")


def text(path):
    with open(path) as file:
        return file.read()


def write_text(path, value):
    Path(path).write_text(json.dumps(value))


def write_picture(path, value):
    Image.new("L", (4, 4), value).save(path)


def write_hdf5(path, value):
    with library("h5py").File(f"{path}.new", "w") as file:
        file["label"] = value
    os.replace(f"{path}.new", path)


def in_a_thread(path):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(text, path).result()


READERS = {
    "open": ("txt", write_text, text),
    "thread": ("txt", write_text, in_a_thread),
    "pathlib": ("txt", write_text, lambda path: Path(path).read_bytes()),
    "pillow": ("png", write_picture, lambda path: Image.open(path).getpixel((0, 0))),
    "numpy": ("npy", np.save, lambda path: np.load(path)),
    "torch": ("pt", lambda path, value: torch.save(value, path), lambda path: torch.load(path)),
    "opencv": ("png", write_picture, lambda path: library("cv2").imread(path)[0, 0, 0]),
    "torchvision": ("txt", write_text, lambda p: library("torchvision").io.image.read_file(p) - 48),
    "h5py": ("h5", write_hdf5, lambda path: library("h5py").File(path)["label"][()]),
    "soundfile": (
        "wav",
        lambda path, value: library("soundfile").write(path, np.int16([value]), 8000),
        lambda path: library("soundfile").read(path, dtype="int16")[0][0],
    ),
    "pyarrow": (
        "parquet",
        lambda path, value: pq.write_table(pa.table({"label": [value]}), path),
        lambda path: pq.read_table(path)["label"][0].as_py(),
    ),
    "safetensors": (
        "safetensors",
        lambda path, value: library("safetensors.numpy").save_file({"a": np.array([value])}, path),
        lambda path: library("safetensors.numpy").load_file(path)["a"][0],
    ),
}


def files(folder, kind, read=None):
    """A maker of the dataset, and what corrects one of its files."""
    ending, write, usual = READERS[kind]
    for index, value in enumerate(labels(7)):
        write(f"{folder}/{index}.{ending}", value)
    read, root = read or usual, str(folder)
    return (
        lambda: Rows(lambda self, index: read(f"{root}/{index}.{ending}")),
        lambda: write(f"{folder}/{WRONG}.{ending}", 8),
    )


@pytest.mark.parametrize("kind", READERS)
def test_a_label_in_a_samples_own_file(tmp_path, kind):
    assert_follows(*files(tmp_path, kind), tmp_path, rf"{WRONG}\.\w+ has", is_local=True)


@needs_linux
def test_a_file_that_only_native_code_opens(tmp_path):
    imread = library("cv2").imread  # No hook reaches it under this name.
    make, correct = files(tmp_path, "opencv", lambda path: imread(path)[0, 0, 0])
    from_cache(make, tmp_path)
    (tmp_path / "model.ckpt").write_text("has no bearing")
    assert from_cache(make, tmp_path) == (labels(7), [])
    assert_follows(make, correct, tmp_path, rf"{WRONG}\.png has")


def from_safetensors(opener, path):
    with opener(path, "np") as file:
        return file.get_tensor("a")[0]


@pytest.mark.parametrize("kind", ["opencv", "safetensors", "torchvision"])
def test_a_native_reader_under_its_own_name_beside_a_larger_file(tmp_path, kind):
    (large := tmp_path / "large").write_bytes(bytes(1 << 16))
    reader, read = {
        "opencv": (library("cv2").imread, lambda reader, path: reader(path)[0, 0, 0]),
        "safetensors": (library("safetensors").safe_open, from_safetensors),
        "torchvision": (library("torchvision.io").read_file, lambda r, path: r(path) - 48),
    }[kind]
    ending, write, _ = READERS[kind]
    paths = [f"{tmp_path}/{index}.{ending}" for index in range(COUNT)]
    for path, value in zip(paths, labels(7), strict=True):
        write(path, value)
    make = lambda: Rows(lambda _, n: large.read_bytes() and read(reader, paths[n]))  # noqa: E731
    assert_follows(make, lambda: write(paths[WRONG], 8), tmp_path, rf"{WRONG}\.\w+ has")


@pytest.mark.parametrize("size", [None, 8])
def test_a_file_behind_a_warm_lru_cache(tmp_path, monkeypatch, size):
    write_text(path := tmp_path / "labels", labels(7))
    monkeypatch.setenv("LABELS", str(path))

    def make(is_warm=True):
        load = functools.lru_cache(size)(lambda name: json.loads(text(os.environ[name])))
        assert not is_warm or load("LABELS")
        return Rows(lambda self, index: load("LABELS")[index])

    from_cache(make, tmp_path)
    assert from_cache(lambda: make(False), tmp_path) == (labels(7), [])
    assert_follows(make, lambda: write_text(path, labels(8)), tmp_path, "result of")


def test_a_file_that_is_loaded_for_the_length(tmp_path, monkeypatch):
    write_text(path := tmp_path / "labels", labels(7))
    monkeypatch.setenv("LABELS", str(path))

    class Measured(Rows):
        def __len__(self):
            return len(self.data())

    def make():
        load = functools.cache(lambda: json.loads(text(os.environ["LABELS"])))
        return Measured(lambda self, index: self.data()[index], load)

    assert_follows(make, lambda: write_text(path, labels(8)), tmp_path, "result of")


def test_a_fast_tokenizers_vocabulary(tmp_path):
    tokenizers, values = pytest.importorskip("tokenizers"), {"0": 0, "1": 1, "2": 2, "rare": 7}

    def read(self, index):
        self.data.enable_truncation(4)  # As a call from transformers does.
        return self.data.encode("rare" if index == WRONG else str(index % 3)).ids[0]

    make = lambda: Rows(read, tokenizers.Tokenizer(tokenizers.models.WordLevel(values, "0")))  # noqa: E731
    assert_follows(make, lambda: values.update(rare=8), tmp_path, "model has")


def test_a_native_objects_pickled_state(tmp_path):
    models, values = pytest.importorskip("tokenizers").models, {"0": 0, "1": 1, "2": 2, "7": 7}
    read = lambda self, index: self.data.token_to_id(str(labels(7)[index]))  # noqa: E731
    make = lambda: Rows(read, models.WordLevel(values, "0"))  # noqa: E731
    assert_follows(make, lambda: values.update({"7": 8}), tmp_path, "data has")


IMPORTS = {
    "dotted": "import own.config\ndef read(self, n): return own.config.LABELS[n]",
    "function": "import own.config\ndef read(self, n): return own.config.label(n)",
    "inner": "def read(self, n):\n from own.config import LABELS\n return LABELS[n]",
    "relative": "def read(self, n):\n from . import config\n return config.LABELS[n]",
    "rare": "def read(self, n):\n if n != 5: return n % 3\n"
    " from . import config\n return config.LABELS[n]",
}


@pytest.mark.parametrize("way", IMPORTS)
def test_a_label_in_another_module(tmp_path, monkeypatch, way):
    def write(value):
        source = f"LABELS = {labels(value)}\ndef label(n): return {value} if n == 5 else n % 3"
        (tmp_path / "own/config.py").write_text(source + "\n" * value)

    def forget():
        for name in ("own", "own.config", "own.rows"):
            sys.modules.pop(name, None)

    def make():
        forget()
        return Rows(library("own.rows").read)

    (tmp_path / "own").mkdir()
    (tmp_path / "own/rows.py").write_text(IMPORTS[way])
    write(7)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert_follows(make, lambda: write(8), tmp_path, r"own.config")
    finally:
        forget()


@pytest.mark.parametrize("is_full", [False, True])
def test_labels_that_are_replaced_during_a_run(tmp_path, is_full):
    dataset = stoker.cached(rows := Rows(at, labels(7)), tmp_path / "cache")
    assert not is_full or whole(dataset) == labels(7)
    rows.data = labels(8)
    with pytest.warns(stoker.StokerWarning, match="'data' changed"):
        assert whole(dataset) == labels(8)
    assert whole(pickle.loads(pickle.dumps(dataset))) == labels(8)
    assert from_cache(lambda: Rows(at, labels(7)), tmp_path)[0] == labels(7)
    rows.data = labels(7)
    assert dataset._stoker_batch(range(COUNT)).tolist() == labels(7)


@pytest.mark.parametrize(
    ("name", "value"),
    [("data", argparse.Namespace(fix=8)), ("read", lambda self, n: labels(8)[n])],
)
def test_options_or_a_function_that_are_replaced_during_a_run(name, value):
    rows = Rows(lambda self, n: labels(self.data.fix)[n], argparse.Namespace(fix=7))
    assert whole(dataset := stoker.cached(rows)) == labels(7)
    setattr(rows, name, value)
    with pytest.warns(stoker.StokerWarning, match=f"'{name}' changed"):
        assert whole(dataset) == labels(8)


def test_a_word_that_names_a_folder_by_chance_costs_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    words = ["runs", "log", *(f"word{number}" for number in range(500))]
    make = lambda: Rows(lambda self, index: pd.isna(self.data[index]), words)  # noqa: E731
    from_cache(make, tmp_path)
    write_text("runs/new.log", 1)
    assert from_cache(make, tmp_path) == ([0] * COUNT, [])


def write_database(path, values):
    with sqlite3.connect(path) as database:
        database.execute("CREATE TABLE IF NOT EXISTS t (n PRIMARY KEY, label)")
        database.executemany("REPLACE INTO t VALUES (?, ?)", enumerate(values))
    database.close()


def write_large(path, values):
    np.array(values + [0] * (1 << 24), np.uint8).tofile(path)


SHARED = {
    "json": (write_text, lambda path: json.loads(text(path)), lambda held, n: held[n]),
    "file": (
        lambda path, values: Path(path).write_bytes(bytes(values)),
        lambda path: open(path, "rb"),  # noqa: SIM115
        lambda held, n: os.pread(held.fileno(), 1, n)[0],
    ),
    "h5py": (write_hdf5, lambda path: library("h5py").File(path), lambda f, n: f["label"][n]),
    "memory map": (write_large, lambda p: np.asarray(np.memmap(p, mode="r")), lambda a, n: a[n]),
    "sqlite": (
        write_database,
        sqlite3.connect,
        lambda held, n: held.execute("SELECT label FROM t WHERE n = ?", [n]).fetchone()[0],
    ),
    "parquet": (
        lambda path, values: pq.write_table(pa.table({"label": values}), path),
        pq.ParquetFile,
        lambda held, n: held.read()["label"][n].as_py(),
    ),
}


@needs_linux
@pytest.mark.parametrize("kind", SHARED)
@pytest.mark.parametrize("when", ["at once", "on first use", "memoised"])
def test_a_label_in_a_file_that_is_opened_once(tmp_path, monkeypatch, kind, when):
    write, opened, read = SHARED[kind]
    write(path := str(tmp_path / "labels"), labels(7))
    monkeypatch.setenv("LABELS", path)  # So the dataset does not hold the path.

    def lazily(self, index):
        if self.data is None:
            self.data = opened(os.environ["LABELS"])
        return read(self.data, index)

    def make():
        if when == "memoised":
            once = functools.cache(lambda: opened(os.environ["LABELS"]))
            return Rows(lambda self, index: read(once(), index))
        return Rows(lazily, opened(path) if when == "at once" else None)

    assert_follows(make, lambda: write(path, labels(8)), tmp_path, "(labels|data) has")


@pytest.mark.parametrize("change", ["added", "removed", "same size and time"])
def test_other_changes_to_a_file(tmp_path, change):
    def read(self, index):
        path = tmp_path / f"{index}.txt"
        return (
            text(path) if os.path.exists(path) else labels(8 if change == "removed" else 7)[index]
        )

    def correct():
        if change == "removed":
            return path.unlink()
        write_text(path, 8)
        os.utime(path, (1, 1))

    path = tmp_path / f"{WRONG}.txt"
    if change != "added":
        write_text(path, 7)
        os.utime(path, (1, 1))
    assert_follows(lambda: Rows(read), correct, tmp_path, "5.txt has", is_local=True)


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "threads": 4}])
def test_workers_and_threads_record_their_files(tmp_path, options):
    make, correct = files(tmp_path, "numpy")
    with stoker.DataLoader(make(), 8, cache_path=tmp_path / "files") as loader:
        list(loader)
    dataset = stoker.cached(make(), tmp_path / "cache")
    with stoker.DataLoader(dataset, 8, cache_path=tmp_path / "files", **options) as loader:
        assert torch.cat(list(loader)).tolist() == labels(7)
    stoker.pack(make(), tmp_path / "pack", **options)
    assert_follows(make, correct, tmp_path, "5.npy has", is_local=True)


def test_a_change_without_bearing_is_checked_once(tmp_path):
    make, _ = files(tmp_path, "open")
    stoker.pack(make(), tmp_path / "pack", num_workers=0)
    write_text(tmp_path / f"{WRONG}.txt", 7)
    for is_checked in (True, False):
        READS.clear()
        assert whole(stoker.pack(make(), tmp_path / "pack", num_workers=0)) == labels(7)
        assert (WRONG in READS) == is_checked and len(READS) < 12


def test_an_option_that_reading_does_not_use_costs_nothing(tmp_path):
    def make(rate):
        return Rows(lambda self, index: self.data.fix, argparse.Namespace(fix=1, lr=rate))

    from_cache(lambda: make(0.1), tmp_path)
    assert from_cache(lambda: make(0.2), tmp_path) == ([1] * COUNT, [])


def test_stores_serve_when_the_whole_source_is_away(tmp_path):
    (source := tmp_path / "drive").mkdir()
    make, _ = files(source, "open")
    from_cache(make, tmp_path), stoker.pack(make(), tmp_path / "pack", num_workers=0)
    (source / f"{WRONG}.txt").unlink()
    with pytest.raises(stoker.StokerError, match=r"5\.txt has changed.*FileNotFoundError"):
        stoker.pack(make(), tmp_path / "pack", num_workers=0)
    shutil.rmtree(source)
    assert whole(stoker.pack(make(), tmp_path / "pack")) == labels(7)
    with pytest.warns(stoker.StokerWarning, match="trusted on length and code"):
        assert from_cache(make, tmp_path) == (labels(7), [])


def cut_within_a_line(path):
    os.truncate(path, path.read_bytes().index(b"\n", 900) - 1)


def cut_after_a_line(path):
    """Just ahead of the line of the sample that is to change."""
    os.truncate(path, path.read_bytes().index(b"\n[%d," % WRONG) + 1)


@pytest.mark.parametrize("damage", [Path.unlink, cut_within_a_line, cut_after_a_line])
def test_a_store_without_its_record_is_not_trusted(tmp_path, damage):
    make, correct = files(tmp_path, "open")
    from_cache(make, tmp_path), stoker.pack(make(), tmp_path / "pack", num_workers=0)
    damage(tmp_path / "pack/sources.jsonl"), damage(next(tmp_path.glob("cache/*.sources")))
    correct()
    with pytest.raises(stoker.StokerError, match="missing or damaged, and sample 5 differs"):
        stoker.pack(make(), tmp_path / "pack", num_workers=0)
    with pytest.warns(stoker.StokerWarning, match="missing or damaged"):
        assert from_cache(make, tmp_path)[0] == labels(8)


def test_a_record_that_is_cut_while_it_grows_is_not_trusted(tmp_path):
    make, correct = files(tmp_path, "open")
    (dataset := stoker.cached(make(), tmp_path / "cache"))[WRONG]
    cut_after_a_line(next(tmp_path.glob("cache/*.sources")))
    whole(dataset)
    correct()
    with pytest.warns(stoker.StokerWarning, match="missing or damaged"):
        assert from_cache(make, tmp_path)[0] == labels(8)


def own_text(self, index):
    if os.environ.get("STOP_AT") == str(index):
        raise OSError("the drive went away")
    return text(self.data / f"{index}.txt")


def test_a_pickle_from_an_earlier_run_is_checked_too(tmp_path, monkeypatch):
    _, correct = files(tmp_path, "open")
    whole(dataset := stoker.cached(Rows(own_text, tmp_path), tmp_path / "cache"))
    saved = pickle.dumps(dataset)
    correct()
    monkeypatch.setattr(cached_module, "_birth", lambda pid: (pid, None))
    dataset = pickle.loads(saved)
    READS.clear()
    assert (whole(dataset), READS) == (labels(8), [WRONG])


def test_an_unfinished_pack_keeps_nothing_stale(tmp_path, monkeypatch):
    _, correct = files(tmp_path, "open")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="went away"):
        patch.setenv("STOP_AT", str(COUNT - 1))
        stoker.pack(Rows(own_text, tmp_path), tmp_path / "pack", num_workers=0)
    with pytest.raises(stoker.StokerError, match=r"code has changed.*pack\.partial"):
        stoker.pack(Rows(lambda *a: own_text(*a), tmp_path), tmp_path / "pack", num_workers=0)
    correct()
    with pytest.warns(stoker.StokerWarning, match=r"5\.txt has changed.*Starting anew"):
        packed = stoker.pack(Rows(own_text, tmp_path), tmp_path / "pack", num_workers=0)
    assert whole(packed) == labels(8)


def test_a_pack_at_a_url(tmp_path):
    (make, correct), url = files(tmp_path, "open"), f"local://{tmp_path}/pack"
    stoker.pack(make(), url, num_workers=0)
    READS.clear()
    assert whole(stoker.pack(make(), url)) == labels(7) and len(READS) <= 8
    correct()
    with pytest.raises(stoker.StokerError, match=r"5\.txt has changed"):
        stoker.pack(make(), url, num_workers=0)


def lines_in(shard):
    READS.append(shard)
    return json.loads(text(shard))


@pytest.mark.parametrize("last", [[3, 4], [3], [3, 3, 3]])
def test_a_pack_of_a_stream(tmp_path, last):
    shards = [tmp_path / f"{number}.json" for number in range(3)]
    for shard, values in zip(shards, [[1] * 20, [2] * 20, [3, 3]], strict=True):
        write_text(shard, values)
    stoker.pack(stoker.Stream(shards, lines_in), tmp_path / "pack")
    READS.clear()
    assert len(stoker.pack(stoker.Stream(shards, lines_in), tmp_path / "pack")) == 42
    assert shards[:1] == READS
    write_text(shards[2], last)
    with pytest.raises(stoker.StokerError, match=r"2\.json has changed"):
        stoker.pack(stoker.Stream(shards, lines_in), tmp_path / "pack")


class Doubled(torch.utils.data.IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return (2 * sample for sample in self.stream)


@needs_linux
def test_ranks_pack_all_of_a_stream(tmp_path):
    def streams():
        plain, other = stream_kit.stream([9] * 4), stream_kit.stream([9] * 4, 10, shuffle_buffer=5)
        mixes = stoker.Mix([plain, other]), stoker.Mix([other, range(30)], length=50)
        return plain, other, Doubled(plain), *mixes

    def pack_each(rank, said):
        return [whole(stoker.pack(one, tmp_path / str(n))) for n, one in enumerate(streams())]

    expected = [list(streams()[number]) for number in range(5)]
    told = stream_kit.stream([9] * 4, rank=1, num_replicas=2)
    assert whole(stoker.pack(told, tmp_path / "told")) == expected[0]
    assert sorted(expected[1]) == stream_kit.everything([9] * 4, 10)
    assert stream_kit.on_ranks(2, pack_each) == [expected, expected]


@needs_linux
def test_ranks_with_other_labels_do_not_share_a_cache():
    def each(rank, said):
        dataset = stoker.cached(Rows(at, labels(rank)))
        for turn in range(2):
            samples = whole(dataset) if turn >= rank else None
            torch.distributed.barrier()
        return samples

    assert stream_kit.on_ranks(2, each) == [labels(0), labels(1)]
