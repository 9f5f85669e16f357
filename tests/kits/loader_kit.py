"""Datasets and helpers for the loader's black-box tests. Spawned workers can import it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

MB = 1 << 20
PATIENCE = 60  # Seconds to wait for what must happen. Only a failing test waits this long.

# name -> (STOKER_PLATFORM, multiprocessing_context)
SETTINGS = {
    "fork": (None, "fork"),
    "spawn": (None, "spawn"),
    "forkserver": (None, "forkserver"),
    "portable": ("portable", "fork"),
    "nofork": ("portable-nofork", None),
}


def under(*settings):
    """Run a test once for each named setting of the `load` fixture."""
    return pytest.mark.parametrize("load", settings, indirect=True)


# Each "nofork" worker is a new interpreter, which costs seconds, so fewer tests run there.
everywhere = under("fork", "spawn", "forkserver", "portable")
also_without_any_fork = under(*SETTINGS)
both_platforms = under("fork", "portable")
without_fork = under("spawn", "forkserver")


class Numbers(Dataset):
    """Sample `i` is `width` int64 copies of `i`."""

    def __init__(self, length=32, width=4):
        self.length = length
        self.width = width

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((self.width,), index)


class Calls(Dataset):
    """Sample `i` is `function(i)`."""

    def __init__(self, function, length=32):
        self.function = function
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Items(IterableDataset):
    """Each pass yields `items()`, in every worker."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


class SavesItsPlace:
    """A stream or a sampler over `share()`, whose state is the count of items that it has given."""

    done = start = 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        for item in list(self.share())[self.done :]:
            self.done += 1
            yield item

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.start = state["done"]


class Shards(IterableDataset):
    """Worker `w` yields `sizes[w]` numbers, counting from 1000 * w."""

    def __init__(self, *sizes):
        self.sizes = sizes

    def __iter__(self):
        shard = worker_id() or 0
        return iter(range(1000 * shard, 1000 * shard + self.sizes[shard]))


class Tally:
    """Lines that any process can append to and read."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def add(self, value):
        with self.path.open("a") as file:
            file.write(f"{value}\n")
        return value

    def numbers(self):
        return [int(line) for line in self.path.read_text().split()]


def worker_id(_index=None):
    info = get_worker_info()
    return info and info.id


def pid(_index=None):
    return os.getpid()


def identity(value):
    return value


def first_time(marker):
    """True for only one caller, of any process."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def flat(batches):
    return [value for batch in batches for value in batch.tolist()]


def rows(batches):
    """The indices in batches of `Numbers`, after checking that every row is intact."""
    indices = []
    for batch in batches:
        values = np.asarray(batch)
        assert (values == values[:, :1]).all()
        indices += values[:, 0].tolist()
    return indices


def assert_same(ours, theirs, path="batch"):
    """Require equal types, structure, dtypes, shapes and values."""
    assert type(ours) is type(theirs), path
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        assert ours.layout == theirs.layout, path
        assert ours.requires_grad == theirs.requires_grad, path
        assert torch.equal(ours.to_dense(), theirs.to_dense()), path
    elif isinstance(theirs, np.ndarray):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs), path
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs), path
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(theirs, list | tuple | deque):
        assert len(ours) == len(theirs), path
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{path}[{number}]")
    else:
        assert ours == theirs, path


def outcomes(iterable):
    """Everything that an iterator gives, with each error in its batch's place."""
    iterator, results = iter(iterable), []
    while len(results) < 10_000:
        try:
            results.append(next(iterator))
        except StopIteration:
            return results
        except Exception as error:
            results.append(error)
    raise AssertionError(f"the iterator never ends; it keeps giving {results[-1]!r}")


def printed(error):
    """An error as Python prints it, less the frames of the test that caught it."""
    return "".join(traceback.format_exception(type(error), error, None))


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def all_end(process_ids, seconds=20):
    return wait_until(lambda: not any(map(is_running, process_ids)), seconds)


def descendants(process_id=None):
    children = psutil.Process(process_id).children(recursive=True)
    return {child.pid for child in children if is_running(child.pid)}


def proportional_bytes(field, process_ids):
    """Sum one PSS field, such as "Pss_Shmem", over processes."""
    total = 0
    for process_id in process_ids:
        with contextlib.suppress(OSError, IndexError):
            text = Path(f"/proc/{process_id}/smaps_rollup").read_text()
            total += 1024 * int(text.split(f"{field}:")[1].split()[0])
    return total


@contextlib.contextmanager
def trainer(function, daemon=False):
    """Run `function` in a forked process group, which costs no second import of torch."""

    def run():
        os.setpgid(0, 0)
        torch.set_num_threads(1)  # OpenMP's threads, if earlier tests started any, are gone.
        function()

    process = multiprocessing.get_context("fork").Process(target=run, daemon=daemon)
    process.start()
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def exit_code(process):
    wait_until(lambda: not process.is_alive())
    return process.exitcode


def in_child(function, daemon=False):
    """Require that `function`, which may spoil its process, passes in a forked one."""
    with trainer(function, daemon) as process:
        assert exit_code(process) == 0


def python(*arguments, cwd=None):
    """Run a fresh interpreter, require that it succeeds, and return it."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0, result.stderr
    return result
