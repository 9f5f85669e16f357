"""Made-up videos and sounds, and running the same code with a cache and without."""

import contextlib
import os
import re
import uuid
import warnings
from fractions import Fraction

import numpy as np
import pytest
from speedups_kit import facts

from stoker._file_cache.location import CacheOptions, open_cache
from stoker._speedups.media.decoders import LazyDecoder
from stoker._speedups.runtime import paths
from stoker._speedups.runtime.session import Speedups

SEEDS = int(os.environ.get("STOKER_TEST_SEEDS", "2"))
FRAMES = 60
_OPEN_GOP = "open-gop=1:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
# A name, and then the codec and its options.
VIDEOS = {
    "b-frames.mp4": ("libx264", {"g": "20", "bf": "3"}),
    "short-groups.mp4": ("libx264", {"g": "2"}),
    "b-frames.mkv": ("libx264", {"g": "14", "bf": "2"}),
    "open-groups.mp4": ("libx264", {"x264-params": _OPEN_GOP}),
    "refresh.mp4": ("libx264", {"x264-params": "intra-refresh=1:keyint=18"}),
    "varying-rate.mp4": ("libx264", {"g": "16"}),
    "hevc.mp4": ("libx265", {"x265-params": f"{_OPEN_GOP}:log-level=none:pools=none"}),
    "vp9.webm": ("libvpx-vp9", {"g": "16", "deadline": "realtime"}),
    "mpeg4.avi": ("mpeg4", {"g": "12", "bf": "2"}),
    "b-frames.avi": ("libx264", {"g": "20", "bf": "3"}),
    "stream.ts": ("libx264", {"g": "10"}),
}


def torchcodec_or_skip():
    """Without FFmpeg's libraries, old versions fail at their import, and new ones at first use."""
    try:
        torchcodec = pytest.importorskip("torchcodec")
        torchcodec._core.get_ffmpeg_library_versions()
    except (RuntimeError, OSError):
        pytest.skip("needs FFmpeg's libraries", allow_module_level=True)
    return torchcodec


def write_video(path, seed=0, size=(112, 48), count=FRAMES):
    av = pytest.importorskip("av")
    codec, options = VIDEOS[path.name]
    rng, (width, height), time = np.random.default_rng(seed), size, 0
    scene = (
        rng.integers(0, 256, (height // 4, width + count, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    )
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30, options, width=width, height=height, pix_fmt="yuv420p")
        stream.thread_count = 1
        for number in range(count):
            pixels = scene[:, number : number + width] ^ rng.integers(
                0, 16, (height, width, 1), "u1"
            )
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 30)
            time += int(rng.integers(1, 4)) if path.name.startswith("varying") else 1
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def damage(path, rng):
    """Change a few bytes among the frames or the samples."""
    data = bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data) // 8, len(data) * 3 // 4), rng.choice([1, 1, 60])
        data[at : at + length] = rng.randbytes(length)
    path.write_bytes(data)


def write_sound(path, seconds=5.0, channels=2, rate=48_000):
    times = np.arange(int(seconds * rate))[:, None] / rate
    noise = np.random.default_rng(0).normal(0, 0.02, (len(times), channels))
    wave = 0.3 * np.sin(times * 1000 * np.arange(1, channels + 1)) + noise
    options = {"format": "OGG", "subtype": "OPUS"} if path.suffix == ".opus" else {}
    pytest.importorskip("soundfile").write(path, wave, rate, **options)
    return path


def attempt(call):
    """All that can be seen of a call: its result or its error, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = facts(call())
        except Exception as error:
            result = "raised", type(error), re.sub(r" at 0x\w+|\[\d\d:\d\d:\d\d]", "", str(error))
    return result, [str(one.message) for one in caught if one.category is not ResourceWarning]


class Cached:
    """A cache of its own, under which calls run as samples."""

    def __init__(self, size=1 << 28):
        self._cache = open_cache(CacheOptions(size, None, uuid.uuid4().hex))
        self._session = Speedups(True, self._cache, dataset=range(1))

    def __call__(self, call):
        with self._session:
            result = self._session.load(lambda _: call(), None)
        assert not paths.switched_off
        return result

    def stats(self):
        return self._session.take_usage().cache

    def assert_same(self, call, note="", times=2):
        expected = attempt(call)
        for time in range(times):
            actual = self(lambda: attempt(call))
            is_same = actual == expected  # pytest would take minutes to show a difference.
            assert is_same, f"{note} {time}: {str(actual)[:300]} != {str(expected)[:300]}"

    def assert_needs_no_decoder(self, call):
        with (
            counted(LazyDecoder, "open") as opened,
            counted(LazyDecoder, "start") as started,
            unchecked(),
        ):
            self.assert_same(call)
        assert started
        assert not opened


def assert_same_series(cached, open_video, any_call, rng, note):
    """A decoder that is kept over several samples, and now and then used outside any."""
    ours, theirs, index = [], [], 0
    expected = attempt(lambda: theirs.append(open_video()))
    assert cached(lambda: attempt(lambda: ours.append(open_video()))) == expected
    for step in range(rng.choice([1, 3, 12]) if ours else 0):
        index, call = any_call(rng, index)
        expected = attempt(lambda call=call: call(theirs[0]))
        run = cached if rng.random() < 0.85 else lambda call: call()
        actual = run(lambda call=call: attempt(lambda: call(ours[0])))
        is_same = actual == expected
        assert is_same, f"{note}, step {step}: {str(actual)[:300]} != {str(expected)[:300]}"


@contextlib.contextmanager
def unchecked():
    """No self-check falls due. When one does depends on the tests that have run before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths, "CHECKED_EVERY", 1 << 60)
        yield


@contextlib.contextmanager
def counted(owner, name):
    """A list that grows with each call of one of stoker's own methods."""
    calls, original = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *all, **named: calls.append(1) or original(*all, **named))
        yield calls
