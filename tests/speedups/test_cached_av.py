"""PyAV through the cache, against PyAV alone."""

import io
import itertools
import random
import shutil

import pytest
from media_kit import SEEDS, VIDEOS, Cached, assert_same_series, damage, write_video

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
