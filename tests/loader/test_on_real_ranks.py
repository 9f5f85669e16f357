"""gather, Mix, Zip and resuming in gloo groups on loopback. The checks are in ranks_job.py."""

import socket
import subprocess
import sys

import many_kit as kit
import pytest
import ranks_job
import torch

from stoker import DataLoader


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


@pytest.mark.slow
def test_three_ranks_under_spawn(tmp_path, capfd):
    torch.multiprocessing.spawn(ranks_job.run, (3, tmp_path / "store"), nprocs=3)
    assert capfd.readouterr().out.count("all checks passed") == 3


def test_two_ranks_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, *address, ranks_job.__file__], capture_output=True, text=True)
    assert done.stdout.count("all checks passed") == 2, done.stderr


def test_with_no_process_group_gather_returns_its_input():
    loader, values = DataLoader(range(5), 2), {"score": torch.ones(5)}
    assert loader.gather(values) is values
    list(loader)
    assert loader.gather(values) is values


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_substitute_batch_is_dropped_in_one_process_too():
    loader = DataLoader(kit.Broken(6, {2, 3}), 2, on_error="skip")
    assert (values := kit.flat(loader)) == [0, 1, 0, 1, 4, 5]
    assert loader.gather(values) == [0, 1, 4, 5]
