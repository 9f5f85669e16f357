"""Where the hooks act: on a sample's threads, in a `collate_fn`, and only while they gain."""

import io
import pickle
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from loader_kit import Calls
from PIL import Image
from speedups_kit import encoded, facts, picture, same_with_speedups, write_folder
from torch.utils._pytree import tree_map_only

from stoker._file_cache.client import CacheStats
from stoker._speedups.libraries.pillow import deferred, images
from stoker._speedups.runtime import scope, session
from stoker._speedups.runtime.session import Speedups

PHOTO = encoded(picture(random.Random(0), 90, 70))


def frame(source=None):
    return Image.open(source or io.BytesIO(PHOTO)).convert("RGB").crop((3, 4, 70, 60))


def in_threads(function, items):
    results = {}

    class Camera(threading.Thread):
        def run(self):
            results[self.item] = function(self.item)

    threads = [Camera() for _ in items]
    for thread, thread.item in zip(threads, items, strict=True):
        thread.start()
    for thread in threads:
        thread.join()
        assert "run" not in vars(thread)
    return [results[item] for item in items]


def in_new_pool(function, items):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def paths(tmp_path):
    return sorted(write_folder(tmp_path, 16).glob("*/*.JPEG"))


def assert_as_stock(loader):
    stock = torch.utils.data.DataLoader(loader.dataset, 4, collate_fn=loader.collate_fn)
    # An image that was pickled has other attributes, so only its pixels count.
    ours, theirs = (tree_map_only(Image.Image, np.array, [*one, *one]) for one in (loader, stock))
    is_same = facts(ours) == facts(theirs)
    assert is_same
    return loader.stats()


@pytest.mark.parametrize("way", ["threads", "new pool", "kept pool"])
@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 1, "cache": "auto"}], ids=str
)
def test_a_samples_threads_take_the_fast_paths(load, paths, pool, way, options):
    run = {"threads": in_threads, "new pool": in_new_pool, "kept pool": pool.map}[way]
    dataset = Calls(lambda n: [np.array(one) for one in run(frame, paths[2 * n : 2 * n + 2])], 8)
    stats = assert_as_stock(load(dataset, **options))
    assert stats.speedups["deferred image"] == 16
    assert (stats.cache.hits, stats.cache.pixel_hits) == (16 * ("cache" in options),) * 2


def test_a_samples_threads_use_the_cache_without_the_speedups(load, paths, pool):
    dataset = Calls(lambda n: pool.submit(paths[n].read_bytes).result(), 8)
    stats = assert_as_stock(load(dataset, num_workers=0, cache="auto", speedups=False))
    assert (stats.cache.misses, stats.cache.hits, stats.speedups) == (8, 8, {})


def test_a_thread_does_its_own_decoding(pool):
    def sample():
        image = pool.submit(frame).result()
        assert deferred.plan_of(image) is None
        return image

    assert "jpeg" in same_with_speedups(sample)


def test_threads_draw_what_they_would_have():
    transforms = pytest.importorskip("torchvision.transforms")
    steps = transforms.RandomResizedCrop(9), transforms.ColorJitter(0.4), transforms.ToTensor()
    recipe = transforms.Compose(steps)
    taken = same_with_speedups(lambda: [in_threads(lambda _: recipe(frame()), [0]) for _ in "ab"])
    assert {"random crop", "colour jitter", "to tensor"} <= taken


def test_other_threads_see_the_plain_libraries(load, pool):
    """One is older than the sample. The other is a pool's, which the sample itself started."""
    asks, answers = queue.Queue(), queue.Queue()

    def look():
        return deferred.plan_of(frame()), scope.current.sample.cache

    def bystander():
        while asks.get():
            answers.put([look(), pool.submit(look).result()])

    def sample(_):
        assert all(pool.submit(look).result())
        asks.put(True)
        return answers.get(timeout=60) == [(None, None)] * 2

    threading.Thread(target=bystander, daemon=True).start()
    assert torch.cat(list(load(Calls(sample, 4), num_workers=0, cache="auto"))).all()
    asks.put(False)


@pytest.mark.parametrize("is_inside_a_hook", [False, True])
def test_a_thread_that_outlasts_its_sample(monkeypatch, is_inside_a_hook):
    made, waits, goes_on = [], threading.Event(), threading.Event()

    def wait():
        waits.set()
        assert goes_on.wait(60)

    def work():
        made.append(frame())
        if is_inside_a_hook:
            monkeypatch.setattr(images, "transposed", lambda *given: wait() or transposed(*given))
        else:
            wait()
        made.append(made[0].transpose(0))
        made.append(scope.current.sample.is_fast)

    def sample(_):
        thread.start()
        assert waits.wait(60) and deferred.plan_of(made[0]) is not None

    thread, transposed = threading.Thread(target=work), images.transposed
    with (speedups := Speedups(True)):
        speedups.load(sample, None)
    assert deferred.plan_of(made[0]) is None
    goes_on.set()
    thread.join()
    assert facts(made) == facts([frame(), frame().transpose(0), False])


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 1}, {"cache": "auto"}], ids=str
)
def test_a_collate_fn_takes_the_fast_paths_and_returns_plain_images(load, paths, options):
    def collate(names):
        return [frame(name).resize((20, 20)) for name in names]

    stats = assert_as_stock(load(Calls(paths.__getitem__, 8), collate_fn=collate, **options))
    assert (stats.speedups["resize"], stats.cache.pixel_hits) == (16, 8 * ("cache" in options))


@pytest.mark.parametrize("side, hooked", [(8, 12), (200, 40)])
def test_hooks_that_gain_nothing_are_left_out(load, monkeypatch, side, hooked):
    monkeypatch.setattr(session, "_LIGHT_SAMPLES", 8)
    dataset = Calls(lambda n: np.array(Image.fromarray(np.full((side, side, 3), n, "u1"))), 160)
    loader = load(dataset, num_workers=0)
    assert torch.cat(list(loader))[:, 0, 0, 0].tolist() == list(range(160))
    assert loader.stats().speedups == {"deferred image": 4 * hooked}
    assert sum(loader.stats().slow_paths.values()) == 160 - 4 * hooked


def test_the_hooks_return_when_the_samples_change(load):
    loader = load(
        Calls(lambda n: n if n < 80 else int(np.array(frame()).sum()), 160), num_workers=0
    )
    list(loader)
    assert loader.stats().speedups["jpeg"] == 160 - 4 * 32


def test_the_counts_of_a_cache_load_from_a_released_pickle():
    stored = b"cstoker._speedups.cache.client\nCacheStats\n(K\x03K\x04tR."
    assert pickle.loads(stored) == CacheStats(hits=3, misses=4)
