"""`stoker.verify` and `stoker verify`."""

import io
import itertools
import os
import random
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from loader_kit import Calls, flat
from PIL import Image
from speedups_data import recipe
from speedups_kit import write_folder
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import stoker
from stoker._doctor.trials import cpu_time, verify
from stoker._speedups.runtime import paths, scope


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(verify, "SECONDS", 0.6)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_image_folder_is_identical(tmp_path, capsys, workers):
    write_folder(tmp_path, 16)
    dataset = ImageFolder(tmp_path, recipe())
    result = stoker.verify(stoker.DataLoader(dataset, 4, True, num_workers=workers, cache="auto"))
    assert result
    assert min(result.torch_samples_per_second, result.stoker_samples_per_second) > 0
    assert "identical" in (said := capsys.readouterr().out)
    assert "jpeg" in said and "CPU time for each sample: torch" in said


class OwnState(torch.utils.data.Dataset):
    def __init__(self):
        self.rng, self.reads = random.Random(0), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        return self.rng.random() + self.reads + index


def test_the_loader_and_the_generators_are_left_as_they_were():
    def make():
        torch.manual_seed(0)
        return DataLoader(OwnState(), 4, True, generator=torch.Generator().manual_seed(1))

    expected = torch.cat([*make(), torch.rand(1)])
    assert stoker.verify(loader := make())
    assert torch.equal(torch.cat([*loader, torch.rand(1)]), expected)


SEEN = []


class Mosaic:
    def __init__(self):
        self.recent, self.counts, self.transform = [], {}, OwnState()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.recent.append(index)
        SEEN.append(index)
        self.counts[index] = self.counts.get(index, 0) + 1
        return random.choice(self.recent) + self.counts[index] + len(SEEN) + self.transform[0]


def test_each_side_begins_with_the_dataset_as_it_was():
    dataset = Mosaic()
    assert stoker.verify(DataLoader(dataset, 4, True))
    assert (dataset.recent, dataset.counts, SEEN) == ([], {}, [])


class HiddenState:
    """It keeps its state where no look at its attributes could put it back."""

    def __init__(self, path):
        self.counter, self.buffer = itertools.count(), np.zeros(4)
        self.file = io.FileIO(path)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.buffer[index % 4] += random.random()
        return next(self.counter), self.buffer.sum(), self.file.read(1)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_each_side_has_a_fresh_copy_of_any_state():
    dataset = HiddenState(__file__)
    with dataset.file:
        assert stoker.verify(DataLoader(dataset, 4, True))
        assert (next(dataset.counter), dataset.buffer.any(), dataset.file.tell()) == (0, False, 0)


def test_a_dataset_that_needs_this_processs_connection_is_read_here():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert stoker.verify(DataLoader(Calls(lambda i: ours.send(b"x") and theirs.recv(1)), 4))


class Resampled(torch.utils.data.IterableDataset):
    def __init__(self, step):
        self.step = step

    def __iter__(self):
        for _ in range(24):
            yield self.step(np.frombuffer(os.urandom(128 * 128 * 3), np.uint8).reshape(128, 128, 3))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_differs_between_runs_has_its_fast_paths_compared(workers):
    transform = recipe()
    stream = Resampled(lambda pixels: transform(Image.fromarray(pixels)))
    result = stoker.verify(DataLoader(stream, 4, num_workers=workers))
    assert (result.outcome, bool(result)) == ("paths-identical", True)
    assert "resize" in result.speedups


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fast_path_that_is_wrong_between_its_sampled_checks_is_found(workers, monkeypatch):
    monkeypatch.setattr(paths, "switched_off", {})
    path, uses = paths.FastPath("halving", "NumPy"), itertools.count()

    def halve(pixels):
        if not (scope.current.sample.is_fast and path.is_on()):
            return pixels // 2
        return path.checked(pixels // 2 + (next(uses) == 5), lambda: pixels // 2)

    result = stoker.verify(DataLoader(Resampled(halve), 4, num_workers=workers))
    assert (result.outcome, result.difference) == ("paths-different", "halving")
    assert not result and paths.CHECKED_EVERY > 1


@pytest.mark.parametrize(
    ("theirs", "ours", "said"),
    [
        (
            [6, 6.3, 5.8],
            [2, 2.1, 1.9],
            "torch 6 ms (5.8 to 6.3), stoker 2 ms (1.9 to 2.1): 3.0x less",
        ),
        ([2, 2.1, 1.9], [3, 3.1, 2.9], "1.5x more"),
        ([2, 2.1, 1.9], [2, 2.2, 1.9], "about the same"),
        ([0.01] * 3, [0.03] * 3, "less than 1 ms a batch apart"),
        ([6, 6], [2, 2], "too noisy"),
        ([6, 2, 9], [2, 1, 4], "too noisy"),
        ([6, 6, 6], [0, 1, 2], "too noisy"),
    ],
)
def test_a_ratio_is_given_only_where_the_spread_allows_it(theirs, ours, said):
    sides = ([cpu_time.Stretch(1, ms, 1000) for ms in side] for side in (theirs, ours))
    assert said in cpu_time.comparison(*sides, 32)


class Unsplit(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(400))


@pytest.mark.parametrize("kind", [DataLoader, stoker.DataLoader])
def test_what_the_repairs_would_change_is_compared_without_them(kind):
    dataset = OwnState()
    sampler = torch.utils.data.DistributedSampler(dataset, 2, 0)
    assert stoker.verify(kind(dataset, 2, sampler=sampler, num_workers=2))
    assert sampler.epoch == 0
    assert stoker.verify(kind(Unsplit(), 4, num_workers=2))


def test_a_weighted_mix_is_identical():
    mix = stoker.Mix([range(50), range(100, 103)], [1, 1], length=20)
    assert stoker.verify(loader := stoker.DataLoader(mix, 4, True))
    assert len(flat(loader)) == 20


def test_a_dataset_that_differs_from_itself():
    dataset = Calls(lambda index: {"x": index, "t": time.time() * (index > 4)})
    result = stoker.verify(DataLoader(dataset, 4))
    assert (result.outcome, bool(result)) == ("unrepeatable", False)
    assert result.difference == 'batch 1, sample 1, field batch["t"]'


def test_a_difference_that_only_stoker_makes():
    def sample(index):
        return torch.tensor([index, index == 6 and not scope.current.sample.is_fast])

    result = stoker.verify(DataLoader(Calls(sample), 4))
    assert (result.outcome, result.difference) == ("different", "batch 1, sample 2, field batch")


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


SCRIPT = """
import os, sys, time, torch
from torch.utils.data import DataLoader

class Noise:
    def __len__(self): return 16
    def __getitem__(self, index): return torch.rand(2) + (len(sys.argv) > 1) * os.urandom(1)[0]

train = DataLoader(Noise(), 4, shuffle=True, num_workers=2, multiprocessing_context="fork")
validation = DataLoader(range(8), 4)
for batch in train:
    time.sleep(600)
"""


@pytest.mark.parametrize(("arguments", "status"), [((), 0), (("unseeded",), 1)])
@pytest.mark.many_cases
def test_the_command_covers_each_loader_and_stops_the_script(tmp_path, arguments, status):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python("-m", "stoker", "verify", "train.py", *arguments, cwd=tmp_path)
    assert done.returncode == status, done.stderr
    assert "range (train.py:10): identical" in done.stdout
    assert f"Noise (train.py:9): {'the dataset differs' if status else 'identical'}" in done.stdout


def test_a_script_with_no_loader_fails():
    done = python("-m", "stoker", "verify", "--", sys.executable, "-c", "pass")
    assert done.returncode == 1
    assert "before it iterated" in done.stderr


@pytest.mark.parametrize("fault", [lambda: -1, lambda: 1 // 0])
def test_a_field_that_never_repeats_hides_no_fault_in_another(fault):
    def sample(index):
        is_wrong = index == 5 and scope.current.sample.is_fast
        return os.urandom(16), fault() if is_wrong else index

    result = stoker.verify(DataLoader(Calls(sample, 8), 4))
    assert result.outcome == "different" and result.difference.startswith("batch 1, ")


def test_an_error_beyond_the_compared_batches_does_not_lose_the_outcome(monkeypatch):
    monkeypatch.setattr(verify, "_MOST_BATCHES", 2)
    assert stoker.verify(DataLoader(Calls(lambda index: 1 // (8 - index), 12), 4))
