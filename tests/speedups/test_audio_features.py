"""torchaudio's filters and Whisper's features, against the libraries alone."""

import random

import numpy as np
import pytest
import torch
from speedups_kit import same_with_speedups


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def audio():
    return pytest.importorskip("torchaudio")


def any_call(audio, rng):
    wave = torch.randn(rng.randint(1, 2), 3000, dtype=rng.choice([torch.float32, torch.float64]))
    rate, new_rate = rng.choice([8000, 44_100, 16_000.0]), rng.choice([16_000, 22_050])
    method = rng.choice(["sinc_interp_hann", "sinc_interp_kaiser", "kaiser_window", "wrong"])
    mels, window = rng.choice([3, 23, 400]), rng.choice(["povey", "blackman"])
    steps, kaldi = audio.transforms, audio.compliance.kaldi
    return rng.choice(
        [
            lambda: audio.functional.resample(wave, rate, new_rate, resampling_method=method),
            lambda: steps.Resample(rate, new_rate, method).kernel,
            lambda: steps.MelSpectrogram(new_rate, n_mels=mels)(wave.float()),
            lambda: steps.MFCC(new_rate, 3, melkwargs={"n_mels": mels}).dct_mat,
            lambda: steps.LFCC(new_rate)(wave.float()),
            lambda: kaldi.fbank(wave, num_mel_bins=mels, window_type=window, dither=1.0),
            lambda: kaldi.mfcc(wave, num_mel_bins=mels),  # It changes its matrix in place.
        ]
    )


def test_filters_equal_the_librarys_with_its_warnings_and_errors(audio):
    taken = set()
    for seed in range(50):
        call = any_call(audio, random.Random(seed))
        taken |= same_with_speedups(lambda call=call: [call(), call()], seed)
    assert "audio filters" in taken


def test_changing_a_filter_in_place_spoils_no_later_one(audio):
    def make():
        return [audio.transforms.Resample(3, 2).kernel.mul_(2) for _ in range(3)]

    assert "audio filters" in same_with_speedups(make)


def test_filters_follow_the_default_dtype(audio):
    def make():
        return audio.functional.create_dct(4, 8, None)

    same_with_speedups(make)
    torch.set_default_dtype(torch.float64)
    try:
        same_with_speedups(make)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_patch_under_a_filter_runs(audio, monkeypatch):
    def make():
        return audio.functional.melscale_fbanks(201, 0.0, 8000.0, 20, 16_000)

    same_with_speedups(make)
    monkeypatch.setattr(audio.functional.functional, "_hz_to_mel", lambda hz, mel_scale: hz / 3)
    assert "audio filters" not in same_with_speedups(make)


@pytest.mark.parametrize("seed", range(8))
def test_whisper_features_equal_the_librarys(seed):
    rng = random.Random(seed)
    options = [{}, {"feature_size": 128}, {"dither": 1e-4}, {"padding_value": 0.1}][seed % 4]
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(
        chunk_length=8, **options
    )
    lengths = [1, 29_599, 29_601, 30_720, rng.randrange(70_000)]
    waves = [np.random.default_rng(seed).normal(0, 10.0**-seed, length) for length in lengths]

    def extract():
        inputs = [*waves, *waves, waves[:3], waves[:3], np.zeros(9), np.ones(200_000)]
        return [dict(extractor(one, sampling_rate=16_000)) for one in inputs]

    assert ("whisper features" in same_with_speedups(extract, seed)) == (seed % 4 < 2)
