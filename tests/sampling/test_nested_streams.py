"""A stream inside a Stream's `read` gives its whole shard, whatever it would split by."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loader_kit import flat
from stream_kit import joined
from torch.utils.data import IterableDataset, get_worker_info

import stoker


def quarter(shard, part):
    return range(40 * shard + 10 * part, 40 * shard + 10 * part + 10)


def own(shard, **ranks):
    return stoker.Stream([quarter(shard, n) for n in range(4)], iter, shuffle_buffer=5, **ranks)


class ByWorker(IterableDataset):
    def __init__(self, shard):
        self.samples = range(40 * shard, 40 * shard + 40)

    def __iter__(self):
        info = get_worker_info()
        yield from self.samples[info.id :: info.num_workers] if info else self.samples


def one_after_another(shard):
    for part in range(4):
        yield from stoker.Stream([quarter(shard, part)], iter)


def told_its_rank(shard):
    return own(shard, rank=1, num_replicas=2)


def mixed(shard):
    return stoker.Mix([own(shard)])


def hugging_face(shard):
    import datasets

    table = datasets.Dataset.from_dict({"n": list(range(40 * shard, 40 * shard + 40))})
    rows = table.to_iterable_dataset(num_shards=4)
    return (row["n"] for row in datasets.distributed.split_dataset_by_node(rows, 1, 2))


@pytest.fixture
def tars(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    for number in range(12):
        with webdataset.TarWriter(f"{tmp_path}/{number}.tar") as tar:
            for n in quarter(0, number):
                tar.write({"__key__": str(n), "cls": n})

    def read(shard):
        paths = [f"{tmp_path}/{4 * shard + part}.tar" for part in range(4)]
        split = {"nodesplitter": webdataset.split_by_node} if shard else {}
        rows = webdataset.WebDataset(paths, shardshuffle=False, **split).decode()
        return (row["cls"] for row in rows)

    return read


@pytest.mark.parametrize(
    "read", [own, ByWorker, one_after_another, told_its_rank, mixed, hugging_face, "tars"]
)
def test_on_two_ranks_with_two_workers(load, request, monkeypatch, read):
    if read is hugging_face:
        pytest.importorskip("datasets.distributed")
    read = request.getfixturevalue(read) if read == "tars" else read
    monkeypatch.setenv("WORLD_SIZE", "2")
    shares = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        shares.append(flat(load(stoker.Stream(range(3), read), num_workers=2)))
    assert sorted(joined(shares)) == list(range(120))


def in_a_thread(shard):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(list, own(shard)).result()


def worker_of(batch):
    return batch, get_worker_info().id


@pytest.mark.parametrize("kind", [stoker.DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("read", [ByWorker, in_a_thread])
def test_code_outside_read_still_sees_its_worker(kind, read):
    batches = list(kind(stoker.Stream(range(2), read), 4, num_workers=2, collate_fn=worker_of))
    assert sorted(joined(batch for batch, _ in batches)) == list(range(80))
    assert {worker for _, worker in batches} == {0, 1}
