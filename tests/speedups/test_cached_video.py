"""Video through the cache, against torchcodec and decord alone."""

import importlib.util
import io
import os
import random
import shutil
import subprocess
import sys
import weakref

import media_kit
import pytest
import torch
from media_kit import (
    FRAMES,
    SEEDS,
    VIDEOS,
    Cached,
    assert_same_series,
    attempt,
    damage,
    unchecked,
    write_video,
)

from stoker._speedups.runtime import hooks

torchcodec = media_kit.torchcodec_or_skip()
VideoDecoder = torchcodec.decoders.VideoDecoder


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    return {name: write_video(folder / name) for name in VIDEOS}


@pytest.fixture
def video(videos, tmp_path):
    return shutil.copy(videos["b-frames.mp4"], tmp_path)


def any_torchcodec_call(rng, near):
    index = rng.choice([near + rng.randint(-1, 3), rng.randint(-3, FRAMES + 1)])
    indices = [index + rng.randint(-5, 9) for _ in range(rng.randint(0, 4))]
    seconds = index / 30 + rng.choice([0, 0, 0.001, 0.02, 0.0333])
    stop, step = index + rng.randint(0, 12), rng.randint(1, 4)
    calls = [
        lambda video: video[index],
        lambda video: video[index:stop:step],
        lambda video: [*video.get_frame_at(index)],
        lambda video: vars(video.get_frames_at(indices)),
        lambda video: vars(video.get_frames_in_range(index, stop, step)),
        lambda video: [*video.get_frame_played_at(seconds)],
        lambda video: vars(video.get_frames_played_at([one / 30 for one in indices])),
        lambda video: vars(video.get_frames_played_in_range(seconds, stop / 30)),
        lambda video: vars(video.get_frames_played_in_range(seconds, stop / 30, 12.0)),
        lambda video: (len(video), vars(video.metadata), str(video.cpu_fallback)),
    ]
    return index, rng.choice(calls)


def opener(path, rng, **options):
    data = path.read_bytes()
    sources = [lambda: path, lambda: str(path), lambda: data, lambda: io.BytesIO(data)]
    source = rng.choice([*sources, lambda: open(path, "rb")])  # noqa: SIM115
    return lambda: VideoDecoder(source(), **options)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("seek_mode", ["exact", "approximate"])
@pytest.mark.parametrize("name", VIDEOS)
def test_torchcodec_gives_what_it_gives_alone(videos, name, seek_mode):
    for seed in range(SEEDS):
        rng = random.Random(f"{name} {seek_mode} {seed}")
        options = rng.choice([{}, {}, {"dimension_order": "NHWC"}, {"output_dtype": torch.float32}])
        cached = Cached(500_000 if seed % 2 else 1 << 28)
        open_video = opener(videos[name], rng, seek_mode=seek_mode, **options)
        for number in range(8):
            assert_same_series(cached, open_video, any_torchcodec_call, rng, (seed, number))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", ["b-frames.mp4", "short-groups.mp4", "b-frames.mkv", "vp9.webm"])
def test_a_damaged_video_gives_what_it_gives_alone(videos, tmp_path, name):
    for seed in range(SEEDS * 2):
        rng, cached = random.Random(f"{name} {seed}"), Cached()
        shutil.copy(videos[name], path := tmp_path / f"{seed}{name}")
        damage(path, rng)
        open_video = opener(path, rng, seek_mode=rng.choice(["exact", "approximate"]))
        for number in range(6):
            assert_same_series(cached, open_video, any_torchcodec_call, rng, (seed, number))


CLIPS = {
    "exact": lambda path, indices: VideoDecoder(path).get_frames_at(indices).data,
    "approximate": lambda path, indices: (
        VideoDecoder(path, seek_mode="approximate").get_frames_at(indices).data
    ),
    "times": lambda path, indices: (
        VideoDecoder(path).get_frames_played_at([index / 30 for index in indices]).data
    ),
}


@pytest.mark.parametrize("kind", CLIPS)
def test_another_clip_of_the_same_groups_opens_no_decoder(video, kind):
    cached, clip = Cached(), CLIPS[kind]
    cached.assert_same(lambda: clip(video, [3, 25, 50]))
    cached.assert_needs_no_decoder(lambda: clip(video, [58, 1, 17, 17, 30]))


def test_times_are_found_as_the_library_does_where_packets_have_other_times(videos):
    cached, path = Cached(), videos["b-frames.avi"]

    def played(start):
        return vars(VideoDecoder(path).get_frames_played_in_range(start / 30, (start + 3) / 30))

    with unchecked():
        for start in range(6):
            cached.assert_same(lambda start=start: played(start))


def test_a_long_frame_is_played_instead_of_the_later_ones_that_it_covers(tmp_path):
    av, path = pytest.importorskip("av"), tmp_path / "long.mkv"
    video = write_video(tmp_path / "short-groups.mp4")
    with av.open(video) as source, av.open(path, "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for number, packet in zip(range(FRAMES), source.demux(), strict=False):
            packet.stream, packet.duration = stream, packet.duration * (9 if number == 4 else 1)
            copy.mux(packet)

    def played():
        return (decoder := VideoDecoder(path))[4], [*decoder.get_frame_played_at(0.25)]

    with unchecked():
        Cached().assert_same(played)


def test_a_decoder_keeps_its_file_when_the_working_directory_changes(video, tmp_path, monkeypatch):
    (other := tmp_path / "other").mkdir()
    write_video(other / "b-frames.mp4", seed=1)

    def frames(index):
        monkeypatch.chdir(tmp_path)
        decoder = VideoDecoder("b-frames.mp4")
        monkeypatch.chdir(other)
        return decoder[index]

    cached = Cached()
    for index in (3, 50):
        cached.assert_same(lambda index=index: frames(index))


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors in /proc")
def test_kept_decoders_do_not_each_hold_a_second_file(tmp_path):
    def used(path):
        (decoder := VideoDecoder(path))[0]
        return decoder

    cached, kept = Cached(), []
    for seed in range(24):
        (folder := tmp_path / str(seed)).mkdir()
        path = write_video(folder / "b-frames.mp4", seed, count=2)
        kept.append(cached(lambda path=path: used(path)))
    names = [os.path.realpath(f"/proc/self/fd/{one}") for one in os.listdir("/proc/self/fd")]
    assert sum(name.startswith(f"{tmp_path.resolve()}/") for name in names) <= len(kept) + 16


def test_a_file_from_fsspec_is_served(video):
    fsspec, cached = pytest.importorskip("fsspec"), Cached()

    def frame(index):
        with fsspec.open(video) as file:
            return VideoDecoder(file, seek_mode="approximate")[index]

    cached.assert_same(lambda: frame(3))
    cached.assert_needs_no_decoder(lambda: frame(4))


def test_a_random_crop_in_the_decoder_stays_random_and_is_not_kept(video):
    def frame():
        torch.manual_seed(len(seeds))
        return VideoDecoder(video, transforms=[torchcodec.transforms.RandomCrop((16, 16))])[3]

    cached, seeds = Cached(), []
    for seed in range(4):
        seeds.append(seed)
        cached.assert_same(frame)
    assert cached.stats().bytes < os.path.getsize(video) + 10_000


def test_a_changed_frame_spoils_no_later_one(video):
    Cached().assert_same(lambda: VideoDecoder(video)[5].add_(1), times=3)


def test_a_rewritten_video_is_decoded_anew(video, tmp_path):
    cached = Cached()
    cached.assert_same(lambda: VideoDecoder(video)[5])
    write_video(tmp_path / "b-frames.mp4", seed=1)
    cached.assert_same(lambda: VideoDecoder(video)[5])


def test_an_open_decoder_outlives_its_file(videos, video):
    cached = Cached()
    cached.assert_same(lambda: VideoDecoder(video)[5])
    decoder = cached(lambda: VideoDecoder(video))
    os.unlink(video)
    expected = attempt(lambda: VideoDecoder(videos["b-frames.mp4"])[55])
    assert cached(lambda: attempt(lambda: decoder[55])) == expected


def test_a_decoder_is_freed_with_its_last_reference(video):
    def is_freed():
        (decoder := VideoDecoder(video)).get_frames_at([3, 4])
        handle = weakref.ref(decoder._decoder)
        del decoder
        return handle() is None

    cached = Cached()
    assert [cached(is_freed) for _ in range(2)] == [True, True]


def test_a_closed_file_raises(tmp_path):
    path = write_video(tmp_path / "b-frames.mp4", size=(320, 240))  # More than FFmpeg buffers.

    def frame(is_closed):
        with open(path, "rb") as file:
            decoder = VideoDecoder(file)
            first = decoder[0]
            return first, file.close() if is_closed else None, decoder[50]

    cached = Cached()
    cached.assert_same(lambda: frame(False))
    for run in (lambda call: call(), cached):
        with pytest.raises(RuntimeError, match="of closed file"):
            run(lambda: frame(True))


def test_a_subclass_and_a_patch_still_run(video, monkeypatch):
    class Dark(VideoDecoder):
        def __getitem__(self, key):
            return super().__getitem__(key) // 2

    cached = Cached()
    cached.assert_same(lambda: Dark(video)[5])
    original = torchcodec._core.get_frame_at_index

    def later(decoder, frame_index):
        return original(decoder, frame_index=frame_index + 1)

    monkeypatch.setattr(torchcodec._core, "get_frame_at_index", later)
    cached.assert_same(lambda: Dark(video)[5])


@pytest.mark.skipif(not importlib.util.find_spec("decord"), reason="needs decord")
def test_decord_gives_what_it_gives_alone(videos):
    """In a process of its own, since decord's FFmpeg replaces other packages' in a process."""
    script = os.path.join(os.path.dirname(media_kit.__file__), "decord_job.py")
    subprocess.run([sys.executable, script, videos["b-frames.mp4"].parent], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_decoder_is_served_in_the_sample_that_imports_its_library(video):
    script = os.path.join(os.path.dirname(media_kit.__file__), "late_import_job.py")
    subprocess.run([sys.executable, script, video], check=True)


def test_torchcodec_without_ffmpeg_is_no_fault(monkeypatch):
    monkeypatch.setattr(torchcodec._core, "ffmpeg_major_version", None, raising=False)
    monkeypatch.setattr(torchcodec._core, "get_ffmpeg_library_versions", lambda: 1 / 0)
    monkeypatch.setattr(hooks, "code_reader", lambda *_: None)
    spec = importlib.util.find_spec("stoker._speedups.libraries.torchcodec")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.VERSIONS[-1] is None
