"""A deferred image cannot be told from one that Pillow has computed."""

import copy
import gc
import io
import pickle
import random

import numpy as np
import pytest
from PIL import Image, ImageFile
from speedups_kit import encoded, picture, same_with_speedups

from stoker._speedups.libraries.pillow import deferred

PHOTO = encoded(picture(random.Random(0), 60, 50))


def opened():
    return Image.open(io.BytesIO(PHOTO)).convert("RGB")


def through_dict(image, target=None):
    target = target or Image.Image()
    vars(target).update(vars(image))
    return target


def aged(value):
    gc.collect()
    return value


def painted_twin():
    twin = through_dict(image := opened())
    twin.putpixel((0, 0), 7)
    return image, twin


@pytest.mark.parametrize(
    "make",
    [
        lambda: through_dict(opened()),
        lambda: aged(through_dict(opened())),
        lambda: through_dict(opened(), Image.new("RGB", (60, 50))),
        lambda: np.asarray(through_dict(opened()).resize((9, 9))),
        painted_twin,
        lambda: (sorted(vars(image := opened())), image),
        lambda: [copier(opened()) for copier in (copy.copy, copy.deepcopy, pickle.dumps)],
        lambda: copy.deepcopy(vars(opened())),
    ],
)
def test_copies(make):
    assert "jpeg" in same_with_speedups(make)


def test_a_load_whose_result_is_dropped_computes_no_pixels(monkeypatch):
    sizes, core_of = [], deferred.core_of

    def recorded(plan):
        sizes.append(plan.size)
        return core_of(plan)

    def read():
        image = Image.open(io.BytesIO(PHOTO))
        image.load()
        return image.resize((9, 8))

    monkeypatch.setattr(deferred, "core_of", recorded)
    assert "jpeg" in same_with_speedups(read)
    assert set(sizes) == {(9, 8)}


def test_load_gives_a_caller_in_c_its_access():
    def read():
        accesses, images = [], [opened(), opened()]
        accesses.extend(map(Image.Image.load, images))  # The statement's own result is dropped.
        accesses[0][1, 1] = 7
        images[1].close()
        return images[0], accesses[1][2, 2]

    assert "jpeg" in same_with_speedups(read)


@pytest.mark.parametrize("trailer", [0, 9, 70_000, 300_000])
@pytest.mark.parametrize("past_block", [None, -1, 0, 1, 2, 3, 9])
def test_the_file_stands_where_pillow_leaves_it(trailer, past_block):
    data = PHOTO
    if past_block is not None:  # A comment moves the image's end to there.
        length = ImageFile.MAXBLOCK + past_block - len(PHOTO) - 2
        data = PHOTO[:2] + b"\xff\xfe" + length.to_bytes(2, "big") + bytes(length - 2) + PHOTO[2:]

    def position():
        image = Image.open(file := io.BytesIO(data + bytes(trailer)))
        image.load()
        return file.tell(), image

    assert "jpeg" in same_with_speedups(position) or past_block in (1, 2)
