import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from integration_kit import STOKER_RUN, python, tests_of

from stoker._cli import main

test_install = tests_of("installed.py")

RANKS = """
import json, sys
import stoker
from stoker import DataLoader as Explicit  # Here torch is first imported from inside stoker.
import torch
from torch.utils.data import DataLoader
from integration_data import Numbers, plain

def rank(number):
    loader = DataLoader(Numbers(4, bad=[1]), 4, num_workers=1, multiprocessing_context="fork")
    options = loader.threads, loader.memory, Explicit(Numbers(1)).on_error
    print(json.dumps([number, options, plain(list(loader))]), flush=True)

if __name__ == "__main__":
    rank("main")
    torch.multiprocessing.spawn(rank)
    print(json.dumps([sys.argv[1:], input()]))
    sys.exit(3)
"""
ENGINE = """
import os, torch
print(type(iter(torch.utils.data.DataLoader([1]))).__module__.partition(".")[0], flush=True)
"""


@pytest.mark.slow
def test_flags_reach_every_rank_and_all_else_passes_through(tmp_path):
    (tmp_path / "train.py").write_text(RANKS)
    flags = ["--threads", "3", "--memory=1GB", "--on-error", "skip"]
    done = python(*STOKER_RUN, *flags, "train.py", "--threads", "a b", cwd=tmp_path, typed="hi\n")
    assert done.returncode == 3, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == [
        ["main", [3, "1GB", "raise"], [[0, 2, 3]]],
        [0, [3, "1GB", "raise"], [[0, 2, 3]]],
        [["--threads", "a b"], "hi"],
    ]


@pytest.mark.slow
def test_a_command_that_starts_ranks(tmp_path):
    (tmp_path / "train.py").write_text(ENGINE)
    ranks = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = ["torchrun", *ranks, "--local-addr=127.0.0.1", "train.py"]
    done = python(*STOKER_RUN, "--", *command, cwd=tmp_path)
    assert (done.stdout.count("stoker"), done.returncode) == (2, 0), done.stderr


def test_a_module_with_stoker_disabled(tmp_path):
    (tmp_path / "train.py").write_text(ENGINE + "import sys; assert 'stoker' not in sys.modules")
    done = python(*STOKER_RUN, "-m", "train", cwd=tmp_path, env={"STOKER_DISABLE": "1"})
    assert (done.stdout, done.returncode) == ("torch\n", 0), done.stderr


def test_a_process_without_a_loader_imports_no_torch_and_dies_of_its_signal():
    code = "import sys, time; print('torch' in sys.modules, flush=True); time.sleep(60)"
    command = [sys.executable, *STOKER_RUN, "--", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "False\n"
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


def test_an_inner_run_adds_to_the_outer_ones_flags():
    show = "import os; print(os.environ['STOKER_RUN_OPTIONS'])"
    inner = [*STOKER_RUN, "--memory", "1000000", "--", sys.executable, "-c", show]
    done = python(*STOKER_RUN, "--threads", "2", *inner)
    assert json.loads(done.stdout) == {"threads": 2, "memory": 1_000_000}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--threads", "0"], "'0' is not a number from 1"),
        (["--memory", "lots"], "'lots' is not a size"),
        (["--on-error", "ignore"], "invalid choice"),
    ],
)
def test_a_bad_flag_is_named_before_anything_runs(flags, said, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["run", *flags, "missing.py"])
    assert stop.value.code == 2
    assert said in capsys.readouterr().err


EVERY_KIND = """
import numpy as np, torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

class Files:
    def __len__(self): return 8
    def __getitem__(self, index): return np.load(f"{index}.npy"), get_worker_info().num_workers

class Unsharded(IterableDataset):
    def __iter__(self): return iter(range(4))

class Keeps(DataLoader):
    def __iter__(self): yield from self._get_iterator()

if __name__ == "__main__":
    loaders = [
        DataLoader(Files(), 4),
        Keeps(Files(), 4, num_workers=1, multiprocessing_context="spawn", persistent_workers=True),
        StatefulDataLoader(Files(), 4),
    ]
    list(loaders[0])
    for loader in loaders:
        print([[part.tolist() for part in batch] for batch in loader])
    print(torch.cat(list(DataLoader(Unsharded(), 4))).tolist())
"""


@pytest.mark.slow
def test_workers_and_the_cache_reach_loaders_on_either_engine(tmp_path):
    (tmp_path / "train.py").write_text(EVERY_KIND)
    for index in range(8):
        np.save(tmp_path / f"{index}.npy", np.array(index))
    done = python(*STOKER_RUN, "--workers", "2", "--cache", "auto", "train.py", cwd=tmp_path)
    batches = str([[[0, 1, 2, 3], [2] * 4], [[4, 5, 6, 7], [2] * 4]])
    assert done.stdout.splitlines() == [batches] * 3 + ["[0, 1, 2, 3]"], done.stderr
    assert "Files (train.py:18), 2 workers: 16 samples" in done.stderr
    assert done.stderr.count("speedups: np.load 100%; cache: 100% hits") == 2
    assert "Unsharded gets num_workers=0" in done.stderr
    assert "served no loader" not in done.stderr


SLOW = """
import multiprocessing, time, torch

class Slow:
    def __len__(self): return 12
    def __getitem__(self, index): return time.sleep(0.1) or index

def rank():
    list(torch.utils.data.DataLoader(Slow(), 4))

multiprocessing.get_context("fork").Process(target=rank).start()
"""


@pytest.mark.slow
def test_the_summary_names_a_flag_or_says_that_there_was_no_loader(tmp_path):
    (tmp_path / "train.py").write_text(SLOW)
    said = python(*STOKER_RUN, "train.py", cwd=tmp_path).stderr
    assert "try --workers auto" in said
    assert "served no loader" not in said
    assert python(*STOKER_RUN, "--quiet", "train.py", cwd=tmp_path).stderr == ""
    assert "served no loader" in python(*STOKER_RUN, "--", sys.executable, "-c", "pass").stderr
