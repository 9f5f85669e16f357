"""Which datasets are known to be stateless."""

import functools
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2

import stoker
from stoker._inspect.known import is_known


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "cats" / "1.jpg")
    return functools.partial(ImageFolder, tmp_path)


def recipe():
    return T.Compose([T.RandomResizedCrop(4), T.RandomApply([T.ColorJitter(0.1)]), T.ToTensor()])


def test_the_libraries_own_types_are_known(folder):
    tensors = data.TensorDataset(torch.zeros(4))
    assert is_known(data.Subset(folder(recipe()), [0]) + folder(), data.default_collate)
    assert is_known(folder(v2.Compose([v2.RandAugment(), v2.ToImage(), v2.ToDtype(torch.float32)])))
    assert is_known(stoker.Mix([tensors, np.zeros(4), range(4)]), stoker.Windows(np.zeros(9), 2))


def test_any_code_of_the_users_on_the_way_is_unknown(folder):
    hooked, overridden = T.Resize(4), T.Resize(4)
    hooked.register_forward_hook(lambda *given: None)
    overridden.forward = lambda image: image
    namesake = type("Resize", (T.Resize,), {"__module__": T.Resize.__module__})(4)
    for transform in (T.Lambda(lambda image: image), hooked, overridden, namesake):
        assert not is_known(folder(T.Compose([T.RandomApply([transform])])))
    assert not is_known(folder(loader=lambda path: path))
    assert not is_known(folder(target_transform=T.ToTensor()))
    assert not is_known(data.Subset(type("Mine", (data.TensorDataset,), {})(torch.zeros(4)), [0]))
    assert not is_known([types.SimpleNamespace()])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (T.RandomResizedCrop, "get_params"),
        (F, "resize"),
        (Image, "open"),
        (Image.Image, "convert"),
        (torch, "randint"),
        (torch.nn.Module, "__call__"),
        (ImageFolder, "__getitem__"),
        (sys.modules[ImageFolder.__module__], "pil_loader"),
    ],
)
def test_a_patched_library_is_unknown_while_the_patch_lasts(folder, owner, name):
    dataset, original = folder(recipe()), getattr(owner, name)
    assert is_known(dataset)
    for patch in (mock.Mock(), functools.wraps(original)(lambda *given: original(*given))):
        with mock.patch.object(owner, name, patch):
            assert not is_known(dataset)
    assert is_known(dataset)


def test_what_lightning_does_to_torch_leaves_a_dataset_known(folder):
    with mock.patch.object(torch, "compile", lambda model: model):
        assert is_known(folder(recipe()))
