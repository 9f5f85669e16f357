"""`stoker run --workers` changes a stream's count only where it is known to split itself."""

import sys
import tarfile
import types
from io import BytesIO

import pytest
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

import stoker
from stoker._engine.loader_state import loader_state_of
from stoker._integrations.workers_flag import overrule


def count(dataset, own, wanted):
    return overrule(DataLoader(dataset), "num_workers", own, wanted)


def assert_same_samples(dataset, workers):
    assert count(dataset, 0, 3) == workers
    loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context="fork")
    assert sorted(map(repr, loader)) == sorted(map(repr, DataLoader(dataset, None)))


class OnlyNamesIt(IterableDataset):
    def __iter__(self):
        print(get_worker_info())
        return iter(range(4))


class OwnStream(stoker.Stream):
    def __iter__(self):
        return iter(range(4))


def shards():
    return stoker.Stream([2, 3, 4], range)


@pytest.mark.parametrize(("own", "wanted"), [(0, 2), (1, 2), (2, 4), (4, 2), (4, 0), (2, "auto")])
def test_an_unknown_stream_keeps_its_count(own, wanted):
    unknown = OnlyNamesIt(), OwnStream([1], range)
    wrapped = stoker.Mix([shards(), OnlyNamesIt()]), ChainDataset([shards(), OnlyNamesIt()])
    for dataset in (*unknown, *wrapped):
        loader = DataLoader(dataset)
        assert overrule(loader, "num_workers", own, wanted) == own
        assert loader_state_of(loader).setup.auto_workers is None


@pytest.mark.parametrize(("own", "wanted"), [(0, 4), (2, 4), (4, 0)])
def test_stokers_streams_and_indexed_datasets_take_any_count(own, wanted):
    for dataset in (range(4), shards(), stoker.Mix([shards(), range(4)]), shards() + shards()):
        assert count(dataset, own, wanted) == wanted


def test_a_package_that_is_only_called_datasets(monkeypatch, tmp_path):
    for name in ("datasets", "datasets.iterable_dataset"):
        module = types.ModuleType(name)
        module.__file__, module.__path__ = str(tmp_path / "datasets" / "__init__.py"), []
        monkeypatch.setitem(sys.modules, name, module)
    module.IterableDataset = type("IterableDataset", (OnlyNamesIt,), {"__module__": name})
    assert count(module.IterableDataset(), 0, 2) == 0


def rows(parts):
    yield from ({"x": 10 * part + number} for part in parts for number in range(3))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_hugging_face_streams(monkeypatch):
    datasets = pytest.importorskip("datasets")
    from datasets.distributed import split_dataset_by_node

    table = datasets.Dataset.from_dict({"x": range(24)})
    stream = table.to_iterable_dataset(4)
    assert_same_samples(stream.map(lambda row: {"y": 1}).filter(lambda row: row["x"] % 5), 3)
    assert_same_samples(datasets.concatenate_datasets([stream, stream]), 3)
    assert_same_samples(split_dataset_by_node(stream, 1, 2), 2)
    assert_same_samples(table.to_iterable_dataset(1), 1)
    made = datasets.IterableDataset.from_generator(rows, gen_kwargs={"parts": [1, 2]})
    assert_same_samples(made, 2)
    shuffled = stream.shuffle(seed=0)
    assert_same_samples(shuffled, min(3, shuffled.num_shards))
    for unknown in (
        stream.take(5),
        stream.skip(5),
        stream.map(lambda row, index: {"y": index}, with_indices=True),
        datasets.interleave_datasets([stream, stream]),
        datasets.concatenate_datasets([stream, stream.rename_column("x", "y")], axis=1),
        split_dataset_by_node(stream, 0, 3),
    ):
        assert count(unknown, 0, 3) == 0
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", lambda self: iter(range(4)))
    assert count(stream, 0, 3) == 0


def test_webdatasets(tmp_path):
    wds = pytest.importorskip("webdataset")
    urls = [str(tmp_path / f"{number}.tar") for number in range(2)]
    for number, url in enumerate(urls):
        with tarfile.open(url, "w") as archive:
            entry = tarfile.TarInfo(f"{number}.cls")
            entry.size = 1
            archive.addfile(entry, BytesIO(b"%d" % number))

    def make(**options):
        return wds.WebDataset(urls, shardshuffle=False, **options).decode().to_tuple("cls")

    assert_same_samples(make().shuffle(4), 2)
    steps = wds.SimpleShardList(urls), wds.split_by_worker, wds.tarfile_to_samples()
    assert_same_samples(wds.DataPipeline(*steps), 2)
    for unknown in (
        make(workersplitter=None),
        make(resampled=True),
        make().with_epoch(2),
        make().slice(1),
        make().compose(wds.split_by_worker),
        wds.DataPipeline(steps[0], wds.shuffle(2), *steps[1:]),
    ):
        assert count(unknown, 0, 3) == 0
