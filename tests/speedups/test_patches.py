"""A patch on any function that a fast path would skip is called, as it is without the speedups."""

import contextlib
import functools
import inspect
import io
import random
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from speedups_kit import MEAN, STD, encoded, outcome, picture, same_with_speedups

import stoker
from stoker._native import native
from stoker._speedups.runtime import paths, watches

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
F = v1.functional
PHOTO = encoded(picture(random.Random(0), 60, 50))
PIXELS = np.asarray(picture(random.Random(1), 30, 30))
DRAWING = encoded(picture(random.Random(2), 40, 30), "PNG")


def opened(data=PHOTO):
    return Image.open(io.BytesIO(data)).convert("RGB")


def on_both_images(recipe):
    return lambda: [recipe(opened()), recipe(Image.fromarray(PIXELS))]


def fused(kit):
    ends = [v1.ToTensor()] if kit is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    crops = [kit.RandomCrop(24, 2), kit.RandomCrop(20, 2, padding_mode="reflect")]
    flips = [kit.RandomHorizontalFlip(1), kit.RandomVerticalFlip(1)]
    steps = [*crops, *flips, kit.RandomResizedCrop(8), *ends, kit.Normalize(MEAN, STD)]
    return kit.Compose(steps)


def by_hand():
    image = ImageOps.expand(opened().crop((1, 2, 40, 30)), 2).transpose(0).resize((20, 20))
    image = image.filter(ImageFilter.GaussianBlur(1)).rotate(9, Image.Resampling.BILINEAR)
    for enhancer in (ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness):
        image = enhancer(image).enhance(0.5)
    other = Image.open(io.BytesIO(DRAWING)).resize((9, 9))
    return np.asarray(ImageOps.equalize(image.copy())), np.asarray(other)


def unfused(kit):
    steps = kit.RandomResizedCrop(9), kit.ColorJitter(0.3, 0.3, 0.3, 0.1)
    return lambda: [end(steps[1](steps[0](opened()))) for end in (F.to_tensor, F.pil_to_tensor)]


def array_files(folder):
    np.save(folder / "a.npy", np.arange(5))
    torch.save({"x": torch.arange(5)}, folder / "b.pt")
    return lambda: (np.load(folder / "a.npy"), torch.load(folder / "b.pt", weights_only=True))


def processor(_):
    pytest.importorskip("transformers.image_processing_backends")
    made = pytest.importorskip("transformers").ViTImageProcessor(do_convert_rgb=True)
    return lambda: made.process_image(opened(), do_convert_rgb=True)


WORK = {
    "v1": lambda _: on_both_images(fused(v1)),
    "v2": lambda _: on_both_images(fused(v2)),
    "v1 unfused": lambda _: unfused(v1),
    "v2 unfused": lambda _: unfused(v2),
    "timm": lambda _: on_both_images(pytest.importorskip("timm.data").create_transform(16)),
    "Pillow": lambda _: by_hand,
    "files": array_files,
    "transformers": processor,
}
PACKAGES = (
    "PIL.",
    "torchvision.",
    "timm.data",
    "transformers.image_",
    "numpy.lib._npyio",
    "numpy.lib._format",
)
PACKAGES += ("torch.serialization", "torch._weights_only_unpickler")


def places_called(work):
    """Each name in the libraries for a function that `work` calls, as a profiler sees it."""
    codes = set()
    sys.setprofile(lambda frame, event, _: event == "call" and codes.add(frame.f_code))
    try:
        outcome(work, False)
    finally:
        sys.setprofile(None)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(PACKAGES)]
    classes = [
        member
        for module in modules
        for member in vars(module).values()
        if type(member) is not types.GenericAlias
        and inspect.isclass(member)
        and member.__module__ == module.__name__
    ]
    for owner in dict.fromkeys([*modules, *classes, torch.nn.Module]):
        for name, value in list(vars(owner).items()):
            function = value.__func__ if type(value) is staticmethod else value
            if type(function) is types.FunctionType and function.__code__ in codes:
                yield owner, name


@contextlib.contextmanager
def counted(owner, name):
    """A patch that keeps the original's name and result. It gives the list of its calls."""
    calls, original = [], getattr(owner, name)

    @functools.wraps(original)
    def patch(*arguments, **options):
        calls.append(name)
        return original(*arguments, **options)

    is_static = type(inspect.getattr_static(owner, name)) is staticmethod
    with mock.patch.object(owner, name, staticmethod(patch) if is_static else patch):
        yield calls


def is_called_alike(work, owner, name):
    counts = []
    for speedups in (False, True):
        with counted(owner, name) as calls:
            result, _ = outcome(work, speedups)
        counts.append((len(calls), result))
    return counts[0] == counts[1]


@pytest.mark.parametrize("name", WORK)
@pytest.mark.many_cases
def test_every_function_that_the_libraries_call(name, tmp_path):
    work = WORK[name](tmp_path)
    taken = same_with_speedups(work)
    places = list(places_called(work))
    skipped = [place for place in places if not is_called_alike(work, *place)]
    assert len(places) > 15 and not skipped
    assert not paths.switched_off and same_with_speedups(work) == taken
    assert taken & {"jpeg", "np.load"} and not any("replaced" in reason for reason in taken)


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
def test_torchs_draws_and_arithmetic(kit):
    work = on_both_images(fused(kit))
    assert "crops and flips" in same_with_speedups(work)
    places = [(torch, name) for name in ("rand", "randint", "empty", "exp", "as_tensor")]
    places += [(torch.Tensor, name) for name in ("uniform_", "random_", "item", "sub_", "__lt__")]
    assert [place for place in [*places, (np, "pad")] if not is_called_alike(work, *place)] == []


@pytest.mark.parametrize("kit", [v1, v2], ids=["v1", "v2"])
def test_methods_of_one_transform_and_of_its_own_class(kit):
    recipe = fused(kit)
    work = on_both_images(recipe)
    assert "crops and flips" in same_with_speedups(work)
    names = "forward get_params make_params transform check_inputs _call_kernel _call_impl __call__"
    for step in recipe.transforms:
        for name in filter(functools.partial(hasattr, step), names.split()):
            assert is_called_alike(work, step, name) and is_called_alike(work, type(step), name)


def test_methods_of_one_image_and_of_a_subclass():
    class Dark(Image.Image):
        def tobytes(self, *arguments):
            return bytes(len(super().tobytes(*arguments)))

    def work():
        dark, dull = opened(), opened()
        dark.__class__, dull.crop = Dark, lambda box: Image.new("RGB", (5, 5))
        recipe = v1.Compose([v1.RandomCrop(5), v1.ToTensor()])
        return F.to_tensor(dark), recipe(dull)

    assert "jpeg" in same_with_speedups(work)


def test_a_kernel_of_v2_and_a_codec_of_pillow():
    work = on_both_images(fused(v2))
    assert "crops and flips" in same_with_speedups(work)
    kernels = v2.functional._utils._KERNEL_REGISTRY[v2.functional.horizontal_flip]
    with mock.patch.dict(kernels, {Image.Image: ImageOps.invert}):
        assert "crops and flips" not in same_with_speedups(work)
    with mock.patch.dict(Image.DECODERS, jpeg=lambda *_: 1 / 0):
        assert "jpeg" not in same_with_speedups(work)


@pytest.mark.parametrize(
    "owner, name, patch",
    [
        (F, "hflip", F.vflip),
        (F, "resize", functools.partial(F.resize, max_size=3)),
        (F, "normalize", mock.Mock(return_value=3)),
        (v1.transforms, "F", types.SimpleNamespace(**{**vars(F), "vflip": F.hflip})),
        (F.vflip, "__code__", (lambda img: img.rotate(90)).__code__),
    ],
    ids=["alias", "partial", "mock", "module", "code"],
)
@pytest.mark.parametrize("has_core", [True, False])
def test_other_kinds_of_patch(monkeypatch, owner, name, patch, has_core):
    from stoker._speedups.libraries.torchvision import compose

    if not has_core:
        monkeypatch.setattr(native, "_comparison", lambda: None)
    compose._fusion.cache_clear()
    work = on_both_images(fused(v1))
    assert "crops and flips" in same_with_speedups(work)
    monkeypatch.setattr(owner, name, patch)
    assert "crops and flips" not in same_with_speedups(work)
    compose._fusion.cache_clear()


def test_a_class_that_only_has_the_librarys_name():
    names = {"__module__": v1.Normalize.__module__, "forward": lambda self, x: x + torch.rand(1)}
    namesake = type("Normalize", (v1.Normalize,), names)
    recipe = v1.Compose([v1.ToTensor(), namesake(MEAN, STD)])
    assert "to tensor" in same_with_speedups(on_both_images(recipe))
    installed = type("Normalize", (v1.Normalize,), names)
    with mock.patch.object(v1.transforms, "Normalize", installed):
        same_with_speedups(on_both_images(v1.Compose([v1.ToTensor(), installed(MEAN, STD)])))


def test_a_patch_that_begins_within_a_sample_or_a_recipe(monkeypatch):
    def work():
        def start(image):
            patches.enter_context(mock.patch.object(F, "vflip", F.hflip))
            return image

        steps = [v1.RandomVerticalFlip(1), start, v1.RandomVerticalFlip(1), v1.ToTensor()]
        with contextlib.ExitStack() as patches:
            first, early = v1.Compose(steps)(opened()), opened().resize((9, 9))
        with mock.patch.object(Image.Image, "frombytes"), mock.patch.object(Image, "new"):
            return first, early.getpixel((3, 3))

    assert {"crops and flips", "resize"} <= same_with_speedups(work)
    monkeypatch.setattr(paths, "CHECKED_EVERY", 1)
    same_with_speedups(work)  # The checks meet the patches for the first time.
    monkeypatch.setattr(watches, "_Walk", None)  # It would take milliseconds for each sample.
    assert "torchvision.transforms.functional.vflip has been replaced" in same_with_speedups(work)


def test_a_patch_that_another_thread_makes_during_a_walk(monkeypatch):
    def patch_first(*arguments):
        monkeypatch.setattr(F, "vflip", lambda image: image)
        return snapshot(*arguments)

    snapshot, watch = (
        native.snapshot,
        watches.CodeWatch(watches.Calls((v1.RandomVerticalFlip.forward,))),
    )
    monkeypatch.setattr(native, "snapshot", patch_first)
    assert watch.holds() and not watch.holds()


def test_patches_on_what_is_not_skipped_cost_no_speed():
    work = on_both_images(fused(v1))
    taken = same_with_speedups(work)
    with counted(Image, "open"), counted(F, "rotate"), mock.patch("warnings.warn"):
        assert same_with_speedups(work) == taken


class Pictures(torch.utils.data.Dataset):
    recipe = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.recipe(opened())


def doubled(tensor, *_):
    return 2 * tensor


def start_doubling(worker):
    F.normalize = doubled


def test_a_patch_between_batches_and_in_worker_init_fn(monkeypatch):
    batches, expected = iter(stoker.DataLoader(Pictures(), 4)), 2 * F.to_tensor(opened())
    assert next(batches)[3].equal(Pictures()[0])
    with contextlib.closing(
        stoker.DataLoader(Pictures(), 4, num_workers=1, worker_init_fn=start_doubling)
    ) as loader:
        assert all(image.equal(expected) for batch in loader for image in batch)
    monkeypatch.setattr(F, "normalize", doubled)
    assert all(image.equal(expected) for image in next(batches))


@pytest.mark.parametrize("owner, name", [("builtins", "open"), ("cv2", "imread")])
def test_the_cache_does_not_stand_in_for_a_patched_reader(tmp_path, owner, name):
    module, path = pytest.importorskip(owner), str(tmp_path / "photo.jpg")
    (tmp_path / "photo.jpg").write_bytes(PHOTO)

    class Files(list):
        def __getitem__(self, index):
            if name == "imread":
                return module.imread(path)
            with open(path, "rb") as file:
                return len(file.read())

    with contextlib.closing(stoker.DataLoader(Files(range(4)), 2, cache="8MB")) as loader:
        list(loader)
        with counted(module, name) as calls:
            list(loader)
    assert len(calls) >= 4


@pytest.mark.slow
def test_patches_from_before_stoker_is_imported():
    program = """
import numpy, torch
from PIL import Image
from torchvision import transforms as T

calls, resize, get_params = [], Image.Image.resize, T.RandomCrop.get_params
T.RandomCrop.get_params = staticmethod(lambda *a: calls.append("crop") or get_params(*a))
Image.Image.resize = lambda *a: calls.append("resize") or resize(*a)
import stoker

class Pictures(list):
    def __getitem__(self, index):
        recipe = T.Compose([T.RandomCrop(20), T.RandomResizedCrop(8, (0.5, 1)), T.ToTensor()])
        return recipe(Image.fromarray(numpy.zeros((30, 30, 3), "u1")))

list(stoker.DataLoader(Pictures(range(12)), 4))
print(calls == ["crop", "resize"] * 12)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
