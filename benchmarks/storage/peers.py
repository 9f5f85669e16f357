"""The `features` job in other stores, each read the way its manual recommends."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks import files, workloads

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"  # It would time a request to the internet.

FIELDS = ("key", "question", "audio", "image", "answer")


def made(name: str, write: Callable[[Path], Any]) -> Path:
    """The folder `name`, written on first use."""
    folder = files.ROOT / name
    if not folder.exists():
        draft = folder.with_name(f"{name}-draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write(draft)
        draft.rename(folder)
    return folder


def _columns() -> dict[str, Any]:
    features = workloads.build("features")
    batch = next(iter(DataLoader(features, len(features))))
    columns = (list(one) if isinstance(one, tuple) else one.numpy() for one in batch)
    return dict(zip(FIELDS, columns, strict=True))


def _write_hdf5(folder: Path) -> None:
    import h5py

    with h5py.File(folder / "features.h5", "w") as file:
        for name, column in _columns().items():
            file[name] = column


class Hdf5(Dataset):
    """Contiguous arrays in one file."""

    def __init__(self) -> None:
        self.path, self.columns = made("features-hdf5", _write_hdf5) / "features.h5", None
        self.length = len(workloads.build("features"))

    def __len__(self) -> int:
        return self.length

    def _open(self) -> list[Any]:
        if self.columns is None:
            import h5py

            file = h5py.File(self.path)
            keys, questions, *arrays = (file[name] for name in FIELDS)
            # The small columns are read once: h5py is slowest at those.
            self.columns = [keys.asstr()[:], questions.asstr()[:], *arrays[:2], arrays[2][:]]
        return self.columns

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(column[index] for column in self._open())


class Hdf5ByBatch(Hdf5):
    """One read for each array. h5py wants the rows in rising order."""

    def __getitems__(self, indices: list[int]) -> list[Any]:
        rising = np.sort(indices)
        keys, questions, *arrays = (column[rising] for column in self._open())
        return [tuple(keys), tuple(questions), *map(torch.from_numpy, arrays)]


def _write_hugging_face(folder: Path) -> None:
    import datasets

    datasets.Dataset.from_dict(_columns()).save_to_disk(folder)


def _write_litdata(folder: Path) -> None:
    from litdata.streaming import Cache

    features, writer = workloads.build("features"), Cache(str(folder), chunk_bytes="64MB")
    for index in range(len(features)):
        writer[index] = dict(zip(FIELDS, features[index], strict=True))
    writer.done()
    writer.merge()


def _as_is(batch: Any) -> Any:
    return batch


def hdf5(workers: int) -> DataLoader:
    return DataLoader(Hdf5(), 256, shuffle=True, num_workers=workers)


def hdf5_by_batch(workers: int) -> DataLoader:
    return DataLoader(Hdf5ByBatch(), 256, shuffle=True, num_workers=workers, collate_fn=_as_is)


def hugging_face(workers: int) -> DataLoader:
    import datasets

    table = datasets.load_from_disk(made("features-datasets", _write_hugging_face))
    return DataLoader(table.with_format("torch"), 256, shuffle=True, num_workers=workers)


def litdata(workers: int) -> DataLoader:
    import litdata

    stream = litdata.StreamingDataset(str(made("features-litdata", _write_litdata)), shuffle=True)
    return litdata.StreamingDataLoader(stream, batch_size=256, num_workers=workers)


# name -> (the module it needs, a function that returns its loader)
PEERS = {
    f"{name}, {workers} workers": (module, partial(make, workers))
    for name, module, make in [
        ("HDF5", "h5py", hdf5),
        ("HDF5 by batch", "h5py", hdf5_by_batch),
        ("datasets", "datasets", hugging_face),
        ("LitData", "litdata", litdata),
    ]
    for workers in (0, 2)
}
