"""Sound through the cache, against soundfile, librosa, torchaudio and torchcodec alone."""

import io
import os
import random
import shutil
import subprocess

import numpy as np
import pytest
from media_kit import SEEDS, Cached, attempt, counted, damage, torchcodec_or_skip, write_sound

from stoker._file_cache.results import Kept
from stoker._speedups.media import sounds
from stoker._speedups.runtime import paths

torchcodec = torchcodec_or_skip()
soundfile, librosa, torchaudio = map(pytest.importorskip, ["soundfile", "librosa", "torchaudio"])
AudioDecoder, _ = torchcodec.decoders.AudioDecoder, librosa.load
NAMES = ["a.flac", "mono.flac", "a.wav", "a.mp3", "a.ogg", "a.opus"]


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    attempt(lambda: librosa.load(folder))  # Its other decoders may warn as they are imported.
    return {n: write_sound(folder / n, 3, 1 if n.startswith("mono") else 2) for n in NAMES}


def any_read(rng):
    start = rng.choice([0, 0, 65_536, rng.randrange(150_000), -5000])
    count = rng.choice([-1, 0, 1, rng.randrange(90_000), rng.randrange(90_000)])
    dtype = rng.choice(["float32", "float64", "int16", np.float32])
    offset, duration = max(start, 0) / 48_000, None if count < 0 else count / 48_000
    stop = None if duration is None else offset + duration
    flag, rate = rng.random() < 0.5, rng.choice([None, 16_000, 48_000])

    def by_object(file):
        with soundfile.SoundFile(file) as sound:
            sound.seek(abs(start))
            return (
                sound.read(count, dtype),
                sound.tell(),
                sound.read(70, fill_value=0),
                sound.tell(),
            )

    def by_decoder(file):
        decoder = AudioDecoder(file, sample_rate=rate)
        spans = [(offset, stop), (0, 0), (1.0, 1.2), (1.2, 1.3), (0.1, 0.2), (0.2, 0.3)]
        samples = [vars(decoder.get_samples_played_in_range(*one)) for one in spans[: 1 + 5 * flag]]
        return samples, vars(decoder.metadata)

    return rng.choice(
        [
            lambda file: soundfile.read(file, count, start, dtype=dtype, always_2d=flag),
            lambda file: soundfile.read(file, start=start, stop=count, fill_value=0.5),
            lambda file: [*soundfile.blocks(file, 50_000, 100, start=start, dtype=dtype)],
            lambda file: librosa.load(file, sr=rate, mono=flag, offset=offset, duration=duration),
            lambda file: torchaudio.load(file, start, count, channels_first=flag),
            lambda file: torchaudio.load(file, start, count, normalize=flag),
            by_object,
            by_decoder,
        ]
    )


def assert_same_reads(path, rng, count):
    cached, data = Cached(), path.read_bytes()
    for number in range(count):
        read, is_object = any_read(rng), rng.random() < 0.3
        cached.assert_same(lambda r=read, o=is_object: r(io.BytesIO(data) if o else path), number)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", NAMES)
def test_readers_give_what_they_give_alone(recordings, name, seed, monkeypatch):
    if seed % 2:  # The self-checks must find no difference either.
        monkeypatch.setattr(paths, "CHECKED_EVERY", 3)
    assert_same_reads(recordings[name], random.Random(f"{name} {seed}"), 16)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.ogg"])
def test_a_damaged_recording_gives_what_it_gives_alone(recordings, tmp_path, name, seed):
    shutil.copy(recordings[name], path := tmp_path / name)
    damage(path, rng := random.Random(f"{name} {seed}"))
    assert_same_reads(path, rng, 10)


WHOLE = {
    "soundfile": soundfile.read,
    "librosa": lambda file: librosa.load(file, sr=16_000),
    "torchaudio": torchaudio.load,
    "torchcodec": lambda file: [AudioDecoder(file).get_all_samples().data],
}


@pytest.mark.parametrize("library", WHOLE)
def test_a_recording_is_kept_once_and_served(recordings, library):
    cached, path = Cached(), recordings["a.flac"]
    size = WHOLE[library](path)[0].nbytes
    cached(lambda: WHOLE[library](path)[0].__imul__(2))
    assert size < cached.stats().bytes < size + os.path.getsize(path) + 20_000
    with counted(Kept, "read_into") as reads:
        cached.assert_same(lambda: WHOLE[library](path))
    assert reads


@pytest.mark.parametrize("read", [torchaudio.load, lambda p, at, n: soundfile.read(p, n, at)])
def test_a_slice_copies_only_itself(recordings, read, monkeypatch):
    cached, path, sizes, read_into = Cached(), recordings["a.flac"], [], Kept.read_into
    cached(lambda: read(path, 1000, 130_000))

    def measure(kept, buffer, start=0):
        sizes.append(buffer.nbytes)
        return read_into(kept, buffer, start)

    monkeypatch.setattr(Kept, "read_into", measure)
    cached.assert_same(lambda: read(path, 65_000, 1000), times=1)
    assert 0 < sum(sizes) <= 16_000


@pytest.mark.parametrize("change", ["directory", "file"])
def test_an_open_recording_stays_the_one_that_was_opened(recordings, tmp_path, monkeypatch, change):
    (other := tmp_path / "other").mkdir()

    def read():
        shutil.copy(recordings["a.flac"], tmp_path / "a.flac")
        shutil.copy(recordings["mono.flac"], other / "a.flac")
        monkeypatch.chdir(tmp_path)
        with soundfile.SoundFile("a.flac") as sound:
            os.chdir(other) if change == "directory" else os.replace(other / "a.flac", "a.flac")
            return sound.read(100)

    Cached().assert_same(read, times=3)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_librosa_warns_each_time_that_soundfile_fails_within_a_slice(recordings, tmp_path):
    data = recordings["a.flac"].read_bytes()
    (path := tmp_path / "a.flac").write_bytes(data[: len(data) * 3 // 4])

    def read():
        return librosa.load(path, sr=None, offset=0.5, duration=2.4)

    assert attempt(read)[1]
    Cached().assert_same(read)


def test_random_slices_do_not_fill_the_cache(recordings):
    cached, path, rng = Cached(), recordings["a.mp3"], random.Random(0)
    for _ in range(60):
        cached(lambda: soundfile.read(path, 20_000, rng.randrange(120_000)))
    assert cached.stats().bytes < 2 * soundfile.read(path)[0].nbytes


def test_slices_that_do_not_overlap_each_have_a_place():
    ends = np.random.default_rng(0).uniform(0.1, 20, 500).cumsum()
    assert len(set(map(sounds.slot, ends, ends[1:]))) == 499


def test_a_file_object_is_left_where_the_library_leaves_it(recordings):
    def read():
        file = io.BytesIO(recordings["a.ogg"].read_bytes())
        return soundfile.read(file), file.tell()

    Cached().assert_same(read)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_librosa_warns_each_time_that_soundfile_fails(recordings, tmp_path):
    path = tmp_path / "a.m4a"
    subprocess.run(["ffmpeg", "-v", "error", "-i", recordings["a.wav"], path], check=True)
    assert attempt(lambda: librosa.load(path))[1]
    cached = Cached()
    cached.assert_same(lambda: librosa.load(path))
    cached.assert_same(lambda: torchaudio.load(path, 3000, 500))


@pytest.mark.parametrize(
    ("library", "owner", "name"),
    [
        ("soundfile", soundfile.SoundFile, "read"),
        ("librosa", soundfile.SoundFile, "read"),
        ("librosa", librosa.core.audio, "to_mono"),
        ("torchaudio", AudioDecoder, "get_samples_played_in_range"),
    ],
)
def test_a_patch_still_runs(recordings, monkeypatch, library, owner, name):
    cached, calls, original = Cached(), [], getattr(owner, name)
    cached.assert_same(lambda: WHOLE[library](recordings["a.flac"]))
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    cached.assert_same(lambda: WHOLE[library](recordings["a.flac"]))
    assert len(calls) == 3
