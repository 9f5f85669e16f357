"""The speedups as a loader's user meets them."""

import functools
import itertools
import random
import re
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from speedups_kit import encoded, facts, picture, write_folder
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset, default_collate

import stoker
from stoker._native import native
from stoker._speedups.runtime import paths

pytest.importorskip("torchvision")

from speedups_data import (
    IMAGE_PATHS,
    IN_PLACE,
    Files,
    Stream,
    assert_as_stock,
    epochs,
    image_folder,
    recipe,
    seed_and_load,
    thumbnail,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
COUNT = 24
with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("pictures"), COUNT)


@pytest.fixture
def load():
    made = []

    def load(dataset, workers=2, **options):
        made.append(stoker.DataLoader(dataset, num_workers=workers, **{"batch_size": 4} | options))
        return made[-1]

    yield load
    for loader in made:
        loader.close()


@pytest.mark.parametrize(
    "options",
    [{"workers": 0}, {}, {"batch_size": None}, {"multiprocessing_context": "spawn"}],
    ids=str,
)
@pytest.mark.many_cases
def test_an_image_folder_gives_stocks_bits_and_draws(load, folder, options):
    loader = load(image_folder(folder), **options)
    taken = assert_as_stock(loader)
    assert {taken[name] for name in (*IMAGE_PATHS, "random crop")} == {2 * COUNT}
    assert loader.stats().slow_paths == {}


@with_and_without_workers
def test_threads(load, folder, workers):
    taken = assert_as_stock(load(ImageFolder(folder, recipe(False)), workers, threads=3))
    assert {taken[name] for name in IMAGE_PATHS} == {2 * COUNT}


@with_and_without_workers
def test_the_switch_changes_no_draw_of_a_shuffled_run(load, folder, workers):
    def run(speedups):
        loader = load(ImageFolder(folder, recipe()), workers, shuffle=True, speedups=speedups)
        return (epochs(loader), torch.rand(1).item()), loader.stats()

    (fast, with_them), (plain, without) = run(True), run(False)
    is_same = fast == plain
    assert is_same and with_them.speedups["random crop"] == 2 * COUNT
    assert without.speedups == without.slow_paths == {}


@with_and_without_workers
def test_a_stream(load, folder, workers):
    assert {*IMAGE_PATHS, "random crop"} <= {*assert_as_stock(load(Stream(folder), workers))}


@with_and_without_workers
def test_array_files(load, tmp_path, workers):
    for number, path in enumerate(Files(write_folder(tmp_path, 8), None).paths):
        np.save(path.with_suffix(".npy"), np.arange(5) * number)
        torch.save(torch.arange(7.0) * number, path.with_suffix(".pt"))

    def read(path):
        return np.load(path.with_suffix(".npy")), torch.load(
            path.with_suffix(".pt"), weights_only=True
        )

    taken = assert_as_stock(load(Files(tmp_path, read), workers))
    assert taken == {"np.load": 16, "torch.load": 16}


@with_and_without_workers
def test_stats_give_each_reason_for_the_slow_path(load, tmp_path, workers):
    write_folder(tmp_path, 6)
    image = picture(random.Random(0), 80, 70)
    image.save(tmp_path / "class0/a.JPEG", progressive=True)
    image.convert("CMYK").save(tmp_path / "class0/b.JPEG")
    loader = load(image_folder(tmp_path), workers)
    taken = assert_as_stock(loader, 1)
    assert (taken["jpeg"], taken["resize"]) == (6, 8)
    assert loader.stats().slow_paths == {"progressive JPEG file": 1, "image of mode CMYK": 1}


def test_the_variable_turns_them_off(load, folder, monkeypatch):
    monkeypatch.setenv("STOKER_SPEEDUPS", "0")
    assert assert_as_stock(load(image_folder(folder))) == {}


@pytest.mark.slow
def test_stoker_run_has_them_unless_told_otherwise(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(3))
    (tmp_path / "train.py").write_text(
        "import numpy, torch\n"
        "class Arrays(list):\n"
        "    def __getitem__(self, index): return numpy.load('array.npy')\n"
        "loader = torch.utils.data.DataLoader(Arrays(range(4)), 2, num_workers=1)\n"
        "print(sum(batch.sum().item() for batch in loader), loader.stats().speedups)\n"
    )
    for flags, taken in (([], {"np.load": 4}), (["--no-speedups"], {})):
        command = [sys.executable, "-m", "stoker", "run", *flags, "train.py"]
        assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"12 {taken}\n"


def libraries():
    """The identity of all that the libraries' modules and classes hold, and of its code."""
    owners = [Image, Image.Image, ImageFile.ImageFile, np, torch.serialization]
    owners += [transforms.functional, transforms.Compose, transforms.RandomResizedCrop]
    return [
        {name: id(getattr(value, "__code__", value)) for name, value in vars(owner).items()}
        for owner in owners
    ]


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 0, "threads": 2}, {}], ids=str)
def test_the_libraries_are_plain_outside_loading(load, folder, options):
    dataset = ImageFolder(folder, recipe(False))
    epochs(load(dataset, **options), 1)  # Python and Pillow set some attributes on first use.
    before, loader = libraries(), load(dataset, **options)
    for _ in loader:
        assert "threads" in options or libraries() == before
    dataset.samples[5] = (folder / "missing.JPEG", 0)
    with pytest.raises(FileNotFoundError):
        list(loader := load(dataset, **options))
    loader.close()
    deadline = time.monotonic() + 30  # A thread finishes the sample that it has begun.
    while "threads" in options and libraries() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert libraries() == before


@with_and_without_workers
def test_images_leave_their_sample_as_plain_ones(load, folder, workers):
    def read(path):
        return Image.open(path).convert("RGB").crop((3, 4, 50, 40))

    assert assert_as_stock(load(Files(folder, read), workers, collate_fn=list))["jpeg"] == 2 * COUNT


@with_and_without_workers
def test_a_damaged_file_raises_inside_the_users_own_try(load, tmp_path, workers):
    def read(path):
        try:
            image, error = Image.open(path).convert("RGB"), ""
        except OSError as caught:
            image, error = Image.new("RGB", (70, 70)), str(caught)
        return np.array(image.crop((0, 0, 8, 8))), error  # The damage is far from this part.

    files = Files(write_folder(tmp_path, 8), read)
    for path, cut in zip(files.paths, (2, 90, 2000), strict=False):
        path.write_bytes(path.read_bytes()[:-cut])
    assert "truncated" in files[1][1]
    loader = load(files, workers)
    assert assert_as_stock(loader, 1)["jpeg"] >= 5
    assert loader.stats().slow_paths == {"damaged JPEG file": 3}
    with pytest.raises(OSError, match=r"(?s)truncated"):
        list(load(image_folder(tmp_path), workers))


@pytest.mark.parametrize("is_split", [False, True])
def test_rows_are_written_in_place_through_torchs_wrappers(load, folder, is_split):
    pictures = ImageFolder(folder, recipe(False, 300 if is_split else 64))
    dataset = Subset(ConcatDataset([pictures] * 3), range(3, 53))
    assert assert_as_stock(load(dataset, batch_size=16), 1)[IN_PLACE] > len(dataset) / 2


class Keeping(ImageFolder):
    """Serves each picture from a cache the second time."""

    def __getitem__(self, index):
        kept, index = vars(self).setdefault("kept", {}), index % 3
        if index not in kept:
            kept[index] = super().__getitem__(index)
        return kept[index]


class Changing(ImageFolder):
    def __getitem__(self, index):
        one, label = super().__getitem__(index)
        two, _ = super().__getitem__(index - 1)
        return one.mul_(0.3).add_(two), label


class Lagging:
    """Wraps a transform, and hands on its previous result."""

    def __init__(self, transform):
        self.transform, self.last = transform, torch.zeros(3, 64, 64)

    def __call__(self, image):
        previous, self.last = self.last, self.transform(image)
        return previous


class LaggingCompose(transforms.Compose):
    last = torch.zeros(3, 64, 64)

    def __call__(self, image):
        previous, self.last = self.last, super().__call__(image)
        return previous


def two_uses_of_one_recipe(folder):
    """The label is a picture too."""
    steps, mask = recipe(False), picture(random.Random(1), 80, 80)
    return ImageFolder(folder, steps, lambda label: steps(mask.rotate(90 * label)))


def recipe_as_target_transform(folder):
    dataset = ImageFolder(folder, recipe(False), recipe(False))
    dataset.samples = [(path, picture(random.Random(path), 80, 80)) for path, _ in dataset.samples]
    return dataset


class Made(IterableDataset):
    def __init__(self, make, *arguments):
        self.make, self.arguments = make, arguments

    def __iter__(self):
        return itertools.islice(self.make(*self.arguments), 60)


class Remembered(ImageFolder):
    __getitem__ = functools.cache(ImageFolder.__getitem__)


def two_folders(folder):
    first, second = ImageFolder(folder, recipe(False)), ImageFolder(folder, recipe(False))
    second.samples.reverse()
    second.transform = first.transform
    return first, second


def recipe_within_another(folder):
    inner = ImageFolder(folder, recipe(False))
    outer = ImageFolder(folder, transforms.Compose([inner.transform, Lagging(torch.as_tensor)]))
    return ConcatDataset([Subset(inner, [0, 1]), outer])


def recipe_that_is_wrapped_midway(folder):
    def label(number):
        if number and type(dataset.transform) is transforms.Compose:
            dataset.transform = Lagging(dataset.transform)
        return number

    dataset = ImageFolder(folder, recipe(False), label)
    return Subset(dataset, range(2, COUNT))


def recipe_as_loader(folder):
    steps = transforms.Compose([seed_and_load, *recipe().transforms])
    return ImageFolder(folder, Lagging(torch.as_tensor), loader=steps)


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: Keeping(folder, recipe(False)),
        lambda folder: Changing(folder, recipe(False)),
        lambda folder: ImageFolder(folder, Lagging(recipe(False))),
        lambda folder: ImageFolder(folder, LaggingCompose(recipe(False).transforms)),
        lambda folder: ImageFolder(
            folder, transforms.Compose([recipe(False), Lagging(torch.as_tensor)])
        ),
        two_uses_of_one_recipe,
        recipe_as_target_transform,
        recipe_as_loader,
        recipe_within_another,
        recipe_that_is_wrapped_midway,
        lambda folder: Made(zip, *two_folders(folder)),
        lambda folder: Made(itertools.cycle, ImageFolder(folder, recipe(False))),
        lambda folder: StackDataset(*two_folders(folder)),
        lambda folder: Subset(Remembered(folder, recipe(False)), [*range(6)] * 8),
    ],
)
@pytest.mark.many_cases
def test_a_dataset_may_keep_or_change_its_tensors(load, folder, make):
    ours = load(make(folder), 1)
    # Each batch is overwritten and dropped, so that its memory serves a later one.
    delivered = [(facts(batch), tree_leaves(batch)[0].fill_(9))[0] for batch in ours]
    is_same = delivered == list(map(facts, torch.utils.data.DataLoader(make(folder), 4)))
    assert is_same and ours.stats().speedups["to tensor"]


@pytest.mark.parametrize("owner", [ImageFolder, Subset])
def test_a_patched_getitem_may_keep_its_tensors(load, folder, monkeypatch, owner):
    def lagging(self, index):
        kept.append(original(self, index))
        return kept[len(kept) // 2]

    kept, original = [], owner.__getitem__
    dataset = ConcatDataset([Subset(ImageFolder(folder, recipe(False)), range(COUNT))] * 3)
    monkeypatch.setattr(owner, "__getitem__", lagging)
    ours = load(dataset, 1, multiprocessing_context="fork")
    delivered = [(facts(batch), batch[0].fill_(9))[0] for batch in ours]
    is_same = delivered == list(map(facts, torch.utils.data.DataLoader(dataset, 4)))
    assert is_same and IN_PLACE not in ours.stats().speedups


def test_a_collate_fn_may_keep_its_samples(load, folder):
    def with_first(samples):
        kept.extend(samples)
        return default_collate([*samples, *kept[:4]])

    kept = []
    taken = assert_as_stock(load(image_folder(folder), 1, collate_fn=with_first), 1)
    assert taken["to tensor"] == COUNT and IN_PLACE not in taken


def test_a_sample_that_fails_after_its_row_was_written_leaves_no_trace(load, folder):
    def check(label):
        return 1 // bool(label % 5)

    dataset = ImageFolder(folder, recipe(False), check)
    dataset.samples = [(path, n + 2) for n, (path, _) in enumerate(dataset.samples)]
    loader = load(dataset, batch_size=8, on_error="skip")
    with pytest.warns(stoker.StokerWarning):
        images = torch.cat([images for images, _ in loader])
    assert images.equal(torch.stack([dataset[n][0] for n in range(COUNT) if (n + 2) % 5]))
    assert loader.stats().speedups[IN_PLACE]


@with_and_without_workers
def test_hugging_face_images(load, folder, workers):
    datasets, steps = pytest.importorskip("datasets", "2"), recipe(False)
    turned = Image.Exif()
    turned[0x0112] = 6
    files = [path.read_bytes() for path in Files(folder, None).paths]
    files[0] = encoded(picture(random.Random(0), 90, 70), exif=turned)
    table = datasets.Dataset.from_dict({"image": files}).cast_column("image", datasets.Image())
    table.set_transform(lambda rows: {"x": [steps(each.convert("RGB")) for each in rows["image"]]})
    taken = assert_as_stock(load(table, workers))
    assert {taken[name] for name in IMAGE_PATHS} == {2 * COUNT}


@with_and_without_workers
def test_webdatasets_images(load, folder, tmp_path, workers):
    webdataset = pytest.importorskip("webdataset")
    shards = [str(tmp_path / f"{name}.tar") for name in ("class0", "class1")]
    for shard, name in zip(shards, ("class0", "class1"), strict=True):
        with tarfile.open(shard, "w") as archive:
            for path in sorted((folder / name).iterdir()):
                archive.add(path, f"{path.stem}.jpg")
    stream = webdataset.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple("jpg")
    taken = assert_as_stock(load(stream.map_tuple(recipe()), workers))
    assert taken["jpeg"] == 2 * COUNT and {*taken} >= IMAGE_PATHS


@with_and_without_workers
@pytest.mark.parametrize("path, function", [("resize", "resize"), ("jpeg", "decode_jpeg")])
@pytest.mark.many_cases
def test_a_path_that_differs_is_switched_off(load, folder, monkeypatch, workers, path, function):
    def off_by_one(*arguments):
        return kernel(*arguments) ^ 1

    assert_as_stock(load(Files(folder, thumbnail), 0), 1)  # The self-tests pass.
    kernel = getattr(native, function)
    monkeypatch.setattr(native, function, off_by_one)
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1)
    with pytest.warns(stoker.StokerWarning) as caught:
        for _ in range(2):
            loader = load(Files(folder, thumbnail), workers)
            loader.multiprocessing_context = "fork" if workers else None  # To inherit the fault.
            assert path not in assert_as_stock(loader)
    (warning,) = [each for each in caught if each.category is stoker.StokerWarning]
    assert re.match(f'The speedup "{path}" gave another result', str(warning.message))
    assert loader.stats().slow_paths == {f"{path} is switched off": 2 * COUNT}


def test_a_pillow_that_the_hooks_do_not_fit_is_left_alone(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(3))
    program = """
import numpy, stoker
from PIL import Image
del Image.Transpose  # As before Pillow 9.1.

class Both(list):
    def __getitem__(self, index):
        return numpy.array(Image.new("L", (9, 9), 7).resize((3, 1))) + numpy.load("array.npy")

loader = stoker.DataLoader(Both(range(4)), 2, num_workers=1, multiprocessing_context="fork")
print(sum(batch.sum().item() for batch in loader), loader.stats().speedups)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "96 {'np.load': 4}\n", done.stderr
    assert done.stderr.count("The speedups for PIL.Image do not fit") == 1
