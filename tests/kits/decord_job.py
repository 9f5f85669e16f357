"""Compares decord under a cache with decord alone, on the videos in a folder."""

import io
import random
import sys
from pathlib import Path

import torch  # isort: skip
import decord
from media_kit import FRAMES, SEEDS, Cached, assert_same_series, unchecked

from stoker._speedups.media.frames import LazyVideo


def any_decord_call(rng, near):
    """No rough seek is among them: after one, decord alone gives other frames now and then."""
    index = rng.choice([near + rng.randint(-1, 3), rng.randint(0, FRAMES)])
    indices = [index + rng.randint(-3, 6) for _ in range(rng.randint(1, 5))]
    calls = [
        lambda video: video[index].asnumpy(),
        lambda video: video.get_batch(indices).asnumpy(),
        lambda video: video.get_batch(indices).asnumpy(),
        lambda video: video.next().asnumpy(),
        lambda video: video.next().asnumpy(),
        lambda video: (video.seek_accurate(index), video.next().asnumpy()),
        lambda video: video.seek(0),
        lambda video: (len(video), video.get_avg_fps(), video.get_key_indices()),
        lambda video: video.get_frame_timestamp(indices),
    ]
    return index, rng.choice(calls)


def compare(path, seed):
    rng, cached = random.Random(f"{path.name} {seed}"), Cached(600_000 if seed % 2 else 1 << 28)
    options = rng.choice([{}, {}, {"width": 32, "height": 24}])
    is_object = rng.random() < 0.3

    def open_video():
        source = io.BytesIO(path.read_bytes()) if is_object else str(path)
        return decord.VideoReader(source, num_threads=1, **options)

    for number in range(5):
        assert_same_series(cached, open_video, any_decord_call, rng, (path.name, seed, number))


def clip(indices):
    with decord.bridge.use_torch():
        frames = decord.VideoReader(str(folder / "b-frames.mp4")).get_batch(indices)
    assert type(frames) is torch.Tensor
    return frames


def hits_after(move):
    """How much the cache gives for the next call."""
    video = cached(lambda: decord.VideoReader(str(folder / "b-frames.mp4")))
    cached(lambda: move(video))
    cached.stats()
    cached(lambda: video.get_batch([3]))
    return cached.stats().pixel_hits


def one_by_one():
    video = decord.VideoReader(str(folder / "b-frames.mp4"))
    return [video.next().asnumpy() for _ in range(FRAMES)]


folder = Path(sys.argv[1])
for name in ("b-frames.mp4", "short-groups.mp4", "b-frames.mkv", "varying-rate.mp4", "hevc.mp4"):
    for seed in range(SEEDS):
        compare(folder / name, seed)
cached = Cached()
cached.assert_same(lambda: clip([3, 25, 50]))
cached.assert_needs_no_decoder(lambda: clip([58, 1, 17, 17, 30]))
assert hits_after(lambda video: video.seek(0))
assert not hits_after(lambda video: video.seek(25))
assert not hits_after(lambda video: video.skip_frames(2))
assert not hits_after(lambda video: video.seek_accurate(25))

# The last stretch cannot be kept, and comes after more calls than a reader remembers.
keep = LazyVideo._keep_stretch
LazyVideo._keep_stretch = lambda self, cache, a, b: b < FRAMES and keep(self, cache, a, b)
with unchecked():
    Cached().assert_same(one_by_one)
