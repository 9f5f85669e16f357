"""Warnings for mistakes that cost memory, time or upright pictures, and raise no error."""

import numpy as np
import pytest
from loader_kit import Calls, Numbers, under
from PIL import Image, ImageOps
from torch.utils.data import Subset

import stoker


def test_loaders_whose_persistent_workers_pile_up_are_named_once(reports):
    def evaluate():
        kept.append(stoker.DataLoader(Numbers(4), 4, num_workers=1, persistent_workers=True))
        list(kept[-1])

    kept = []
    for _ in range(6):
        evaluate()
    assert f"4 earlier ones from {__file__}" in reports.one_warning("pile up")
    for loader in kept:
        loader.close()


def test_a_list_of_loaders_and_loaders_that_are_dropped_are_no_pile():
    def make():
        return stoker.DataLoader(Numbers(4), 4, num_workers=1, persistent_workers=True)

    for _ in range(5):
        list(make())
    assert [len(list(loader)) for loader in [make() for _ in range(5)]] == [1] * 5


def photographs(folder, orientation, read):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (8, 8)).save(folder / "0.jpg")
    Image.new("RGB", (8, 8)).save(folder / "1.jpg", exif=exif)
    return Calls(lambda index: np.array(read(Image.open(folder / f"{index % 2}.jpg"))), 12)


@pytest.mark.parametrize(("workers", "orientation"), [(0, 6), (2, 8)])
def test_photographs_on_their_side(load, reports, tmp_path, workers, orientation):
    dataset = photographs(tmp_path, orientation, lambda image: image.convert("RGB"))
    list(load(dataset, num_workers=workers))
    assert "exif_transpose" in reports.one_warning("on their side, such as .*1.jpg")


@pytest.mark.parametrize(
    ("orientation", "read"),
    [(1, Image.Image.copy), (6, lambda image: ImageOps.exif_transpose(image.convert("RGB")))],
)
def test_photographs_that_are_upright_or_turned_by_the_dataset(load, tmp_path, orientation, read):
    assert len(list(load(photographs(tmp_path, orientation, read), num_workers=0))) == 3


def test_arrays_that_hugging_face_stores_as_nested_lists(load, reports):
    datasets = pytest.importorskip("datasets")
    columns = {"tokens": [[1] * 5000] * 4, "picture": list(np.zeros((4, 3, 48, 48), np.uint8))}
    lists = datasets.Dataset.from_dict(columns).with_format("torch")
    fine = lists.cast_column("picture", datasets.Array3D((3, 48, 48), "uint8"))
    list(load(fine, num_workers=0))
    list(load(lists.with_format("torch", ["tokens"]), num_workers=0))
    assert not reports.said()
    list(load(Subset(lists, range(4)), num_workers=0))
    assert "Array3D" in reports.one_warning("'picture' as nested lists")


@under("forkserver")
def test_an_hdf5_file_that_cannot_be_sent_is_named_by_its_attribute(load, tmp_path):
    h5py = pytest.importorskip("h5py")
    dataset = Numbers()
    with h5py.File(tmp_path / "rows.h5", "w") as dataset.file:
        dataset.file["rows"] = np.arange(4)
        with pytest.raises(stoker.StokerError, match=r"dataset\.file, a File, cannot be sent"):
            list(load(dataset))
