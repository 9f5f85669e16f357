"""PyAV through the cache, against PyAV alone."""

import contextlib
import io
import itertools
import os
import random
import shutil
import sys
import threading

import pytest
from media_kit import SEEDS, VIDEOS, Cached, assert_same_series, damage, unchecked, write_video

av = pytest.importorskip("av")
PROPERTIES = "pts dts time time_base duration key_frame pict_type colorspace color_range rotation"
PROPERTIES += " best_effort_timestamp is_corrupt interlaced_frame width height"
SCALER = av.video.reformatter.VideoReformatter()


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return {name: write_video(folder / name) for name in VIDEOS}


def seen(frame):
    properties = [getattr(frame, name) for name in PROPERTIES.split()]
    properties += [type(frame), frame.format.name, [*map(bytes, frame.side_data.values())]]
    scaled = SCALER.reformat(frame, 50, 70, "bgr24", threads=1).to_ndarray()
    return properties, frame.to_ndarray(), frame.to_ndarray(format="rgb24", threads=1), scaled


def any_call(rng, near):
    index, count = rng.choice([0, near, rng.randrange(60)]), rng.choice([1, 7, 25, 99])
    skipped = rng.choice(["DEFAULT", "DEFAULT", "NONREF"])

    def go_on(video):
        return [seen(frame) for frame in itertools.islice(video.decode(video=0), count)]

    def clip(video):
        video.seek(index * av.time_base // 30)
        return go_on(video)

    def by_packets(video):
        context = video.streams.video[0].codec_context
        context.skip_frame, found = skipped, []
        for packet in itertools.islice(video.demux(video=0), count):
            found += map(seen, context.decode(packet))
            packet.pts = packet.dts = 0
        return found

    return index, rng.choice([go_on, clip, clip, clip, by_packets])


def opener(path, rng):
    is_object, threads = rng.random() < 0.5, rng.choice([1, 1, 3])

    def open_video():
        video = av.open(io.BytesIO(path.read_bytes()) if is_object else path)
        video.streams.video[0].thread_type = "FRAME"
        video.streams.video[0].thread_count = threads
        return video

    return open_video


@pytest.mark.parametrize("name", VIDEOS)
def test_pyav_gives_what_it_gives_alone(videos, name):
    for seed in range(SEEDS):
        rng, cached = random.Random(f"{name} {seed}"), Cached(300_000 if seed % 2 else 1 << 28)
        open_video = opener(videos[name], rng)
        for number in range(4):
            assert_same_series(cached, open_video, any_call, rng, (seed, number))


def clip(path, start, count):
    with av.open(path) as video:
        video.streams.video[0].thread_count = 1
        video.seek(start * av.time_base // 30)
        return [seen(frame) for frame in itertools.islice(video.decode(video=0), count)]


@pytest.mark.parametrize("name", ["b-frames.mp4", "vp9.webm", "mpeg4.avi"])
def test_a_damaged_video_gives_what_it_gives_alone(videos, tmp_path, name):
    for seed in range(SEEDS * 2):
        rng, cached = random.Random(f"{name} {seed}"), Cached()
        shutil.copy(videos[name], path := tmp_path / f"{seed}{name}")
        damage(path, rng)
        for _ in range(3):
            place = path, rng.randrange(60), rng.randrange(30)
            cached.assert_same(lambda place=place: clip(*place), seed)


@pytest.mark.parametrize("name", ["b-frames.mp4", "vp9.webm", "mpeg4.avi"])
def test_a_shorter_clip_is_served_after_its_first_frame(videos, name):
    cached, path = Cached(), videos[name]
    cached(lambda: clip(path, 29, 30))
    cached.stats()
    cached.assert_same(lambda: clip(path, 30, 20), times=1)
    assert cached.stats().pixel_hits >= 19


def test_a_rotated_copy_keeps_its_rotation(videos, tmp_path):
    with av.open(videos["b-frames.mp4"]) as source, av.open(tmp_path / "a.mp4", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(90)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    cached = Cached()
    cached.assert_same(lambda: clip(videos["b-frames.mp4"], 0, 9))
    assert 90 in clip(tmp_path / "a.mp4", 0, 9)[-1][0]
    cached.assert_same(lambda: clip(tmp_path / "a.mp4", 0, 9))


def test_frames_that_the_scaler_refuses_are_left_to_the_library(tmp_path, monkeypatch):
    options = {"x264-params": "colormatrix=YCgCo"}
    monkeypatch.setitem(VIDEOS, "ycgco.mp4", ("libx264", options))
    path = write_video(tmp_path / "ycgco.mp4", count=6)

    def planes():
        with av.open(path) as video:
            return [frame.to_ndarray() for frame in video.decode(video=0)]

    Cached().assert_same(planes)


def test_a_reorder_depth_that_the_program_sets_after_a_seek_is_heeded(videos):
    def counts(depth):
        with av.open(videos["b-frames.mp4"]) as video:
            next(video.decode(video=0))
            video.seek(av.time_base)
            if depth:
                video.streams.video[0].codec_context.reorder_depth = depth
            return [len(packet.decode()) for packet in video.demux()]

    cached = Cached()
    with unchecked():
        cached.assert_same(lambda: counts(None))
        cached.assert_same(lambda: counts(5))


def test_self_tests_on_two_threads_do_not_fail_each_other(videos, monkeypatch):
    Cached()(lambda: clip(videos["b-frames.mp4"], 0, 1))
    decoding, results = sys.modules["stoker._speedups.libraries.av.decoding"], []
    begun, may_go_on, original = threading.Event(), threading.Event(), av.open
    other = threading.Thread(target=lambda: results.append(decoding._self_test()))

    @contextlib.contextmanager
    def open_video(*arguments):
        if threading.current_thread() is other:
            begun.set()
            may_go_on.wait()
        with original(*arguments) as video:
            yield video
        if threading.current_thread() is not other:
            other.start()
            begun.wait()

    monkeypatch.setattr(av, "open", open_video)
    try:
        results.append(decoding._self_test())
    finally:
        may_go_on.set()
    other.join()
    assert results == [True, True]


def test_frames_out_of_order_bear_on_the_timestamps_after_a_seek(videos):
    def times():
        with av.open(videos["b-frames.avi"]) as video:
            first = [*itertools.islice(video.decode(video=0), 23)]
            video.seek(0)
            return [one.best_effort_timestamp for one in (*first, *video.decode(video=0))]

    with unchecked():
        Cached().assert_same(times)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the processors of a thread")
@pytest.mark.skipif("libsvtav1" not in av.codecs_available, reason="needs an encoder for AV1")
def test_av1_frames_come_as_late_as_with_this_number_of_processors(tmp_path, monkeypatch):
    monkeypatch.setitem(VIDEOS, "av1.mp4", ("libsvtav1", {"preset": "12", "svtav1-params": "lp=1"}))
    path, allowed = (
        write_video(tmp_path / "av1.mp4", size=(64, 64), count=12),
        os.sched_getaffinity(0),
    )

    def times():
        with av.open(path) as video:
            next(video.decode(video=0))
            video.seek(0)
            return [[frame.pts for frame in packet.decode()] for packet in video.demux()]

    (cached := Cached())(times)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        with unchecked():
            cached.assert_same(times)
    finally:
        os.sched_setaffinity(0, allowed)
