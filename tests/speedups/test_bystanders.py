"""What the hooks leave to other tools, threads and processes."""

import gc
import os
import queue
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from loader_kit import Calls, assert_same
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms import v2

import stoker
from stoker._speedups.runtime import paths, scope


def picture(index=0):
    return Image.fromarray(np.random.default_rng(index).integers(0, 256, (200, 200, 3), np.uint8))


def both(dataset, **options):
    for kind in (stoker.DataLoader, torch.utils.data.DataLoader):
        torch.manual_seed(0)
        yield list(kind(dataset, 2, **options))


@pytest.mark.slow
def test_a_compiled_transform_works_while_the_hooks_are_in_place():
    recipe = v2.Compose([v2.CenterCrop(4), v2.Normalize([0.5] * 3, [0.2] * 3)])
    compiled = torch.compile(recipe, backend="eager")
    assert_same(*both(torch.rand(4, 3, 8, 8), collate_fn=lambda rows: compiled(torch.stack(rows))))


def test_pillow_inside_a_compiled_function_is_left_alone():
    @torch.compile(backend="eager")
    def small(index):
        return torch.from_numpy(np.array(picture(index).resize((9, 9)))) / 2

    assert_same(*both(Calls(small, 2)))
    assert not paths.switched_off


def test_an_image_from_another_thread_brings_no_search_of_the_heap():
    def sample(index):
        images = queue.Queue()
        threading.Thread(target=lambda: images.put(picture(index).crop((9, 9, 150, 150)))).start()
        return np.array(images.get())

    with mock.patch.object(gc, "get_referrers", side_effect=AssertionError):
        assert_same(*both(Calls(sample, 16)))


def test_a_changed_table_of_filters_is_followed():
    recipe = T.Compose([T.RandomResizedCrop(64), T.ToTensor()])
    dataset = Calls(lambda index: recipe(picture(index)), 8)
    list(stoker.DataLoader(dataset))
    with mock.patch.dict(F.pil_modes_mapping, {T.InterpolationMode.BILINEAR: Image.NEAREST}):
        assert_same(*both(dataset))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_that_a_sample_forks_is_outside_its_scope():
    def sample(_):
        if not (child := os.fork()):
            os._exit(scope.current.sample.is_fast)
        return scope.current.sample.is_fast, os.waitpid(child, 0)[1]

    assert next(iter(stoker.DataLoader(Calls(sample), None))) == [True, 0]
