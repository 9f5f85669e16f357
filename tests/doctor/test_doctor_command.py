"""`stoker doctor`, as a user runs it. Each run also checks that no process or trace is left."""

import os
import re
import signal
import sys
import time

import pytest
from doctor_kit import Command

from stoker._cli import doctor as command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sends signals, and reads /proc")

DATA = """
import pathlib, subprocess, sys, time
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

class Slow(Dataset):
    def __init__(self, length=100_000, latency=0.02, hangs_at=None):
        self.length, self.latency, self.hangs_at = length, latency, hangs_at
        self.names = [f"{n:0100}" for n in range(20_000)]
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        if index == self.hangs_at:
            subprocess.run(["sleep", "300"])
        time.sleep(self.latency)
        return index
"""
HANGING_LINE, WAITING_LINE = 14, 15


@pytest.fixture
def doctor(tmp_path):
    doctor = Command(tmp_path)
    yield doctor
    for process in doctor.survivors():
        process.kill()


@pytest.mark.slow
def test_torchrun_has_every_rank_followed(doctor):
    source = """
import torch.distributed as dist
dist.init_process_group("gloo")
data = Slow(101, latency=0.11 * dist.get_rank())
for _ in DataLoader(data, sampler=DistributedSampler(data, shuffle=False), num_workers=1):
    time.sleep(0.04)
    dist.all_reduce(torch.zeros(1))
dist.destroy_process_group()
"""
    doctor.write("train.py", DATA + source)
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = doctor.run("--", "torchrun", *loopback, "--nproc-per-node=2", "train.py")
    assert result.status == 0, result.err
    assert list(result.found) == ["waiting-for-rank", "padded-evaluation"], result.out
    finding = result.found["waiting-for-rank"]
    assert (finding["evidence"]["rank"], finding["line"]) == (1, WAITING_LINE)
    assert [rank["rank"] for rank in result.verdict["ranks"]] == [0, 1]


@pytest.mark.slow
def test_workers_are_followed_under_every_start_method(doctor):
    source = """
import stoker
if __name__ == "__main__":
    for loader in (
        DataLoader(Slow(20), num_workers=1, multiprocessing_context="spawn"),
        DataLoader(Slow(20), num_workers=1, multiprocessing_context="forkserver"),
        stoker.DataLoader(Slow(20), num_workers=1, multiprocessing_context="spawn"),
    ):
        print(sum(loader).item(), *sys.argv[1:])
"""
    doctor.write("train.py", DATA + source)
    result = doctor.run("-m", "train", "--json", "mine")
    assert result.out.startswith("190 --json mine\n" * 3), result.err
    assert [one["start_method"] for one in result.loaders] == ["spawn", "forkserver", "spawn"]
    for loader in result.loaders:
        assert loader["samples"] >= 10 and loader["ms_per_sample"]["storage"] > 10
        assert max(loader["start_seconds"], key=loader["start_seconds"].get) == "imports"
    heaviest = result.found["slow-start"]["evidence"]["heaviest_attributes"][0]
    assert heaviest["path"] == "dataset.names"


@pytest.mark.slow
def test_a_class_from_a_notebook_cannot_reach_a_spawned_worker(doctor):
    source = DATA + 'list(DataLoader(Slow(), num_workers=1, multiprocessing_context="spawn"))'
    result = doctor.run("--", sys.executable, "-c", source)
    assert (result.status, list(result.found)) == (124, ["cannot-reach-worker"])
    assert "Can't get attribute 'Slow'" in result.found["cannot-reach-worker"]["message"]


@pytest.mark.slow
def test_a_script_with_no_main_guard_cannot_reach_a_spawned_worker(doctor):
    source = DATA + 'list(DataLoader(Slow(), num_workers=1, multiprocessing_context="spawn"))'
    result = doctor.run(doctor.write("train.py", source))
    assert list(result.found) == ["cannot-reach-worker"], result.out
    assert '__name__ == "__main__"' in result.found["cannot-reach-worker"]["fix"]


@pytest.mark.slow
def test_a_stall_just_before_the_time_limit_is_reported_with_every_stack(doctor):
    source = "list(DataLoader(Slow(hangs_at=7), batch_size=2, num_workers=2))"
    result = doctor.run("--seconds", "3", doctor.write("tränen.py", DATA + source))
    assert (result.status, list(result.found)) == (124, ["stuck-worker"]), result.out
    finding = result.found["stuck-worker"]
    assert (os.path.basename(finding["file"]), finding["line"]) == ("tränen.py", HANGING_LINE)
    assert finding["evidence"]["sample"] == 7
    assert " ".join(finding["evidence"]["stacks"]).count("pid") == 3


def test_a_terminal_shows_progress_and_ctrl_c_reports(doctor):
    import pty

    doctor.write("train.py", DATA + "for _ in DataLoader(Slow(), num_workers=1): pass")
    doctor.environment["TERM"] = "xterm"
    for name in ("NO_COLOR", "COLUMNS"):  # A new terminal has no width of its own either.
        doctor.environment.pop(name, None)
    screen, terminal = pty.openpty()
    # A shell that runs the tests in the background has them ignore Ctrl-C, as children then do.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = doctor.start("train.py", stdout=terminal, stderr=terminal, start_new_session=True)
    signal.signal(signal.SIGINT, handler)
    os.close(terminal)
    shown = b""
    # Not at 0 batches: Python drops a Ctrl-C that arrives while torch forks its worker.
    while not re.search(rb" [1-9]\d* batches, ", shown):
        shown += os.read(screen, 4096)
    os.killpg(process.pid, signal.SIGINT)
    with pytest.raises(OSError):  # The terminal's last user has gone.
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    result = doctor.finish(process)
    assert (result.status, result.verdict["ending"]) == (130, "interrupted")
    assert b"\x1b[1mstoker doctor: " in shown and b"The run was interrupted." in shown


@pytest.mark.slow
def test_a_script_that_fails_keeps_its_status_and_leaves_no_command_of_a_worker(doctor):
    source = "list(DataLoader(Slow(hangs_at=1), num_workers=1, timeout=4))"
    result = doctor.run(doctor.write("train.py", DATA + source))
    assert result.status == 1 and "Traceback" in result.err
    assert "failed with exit status 1: RuntimeError: DataLoader timed out" in result.out
    assert result.found["stuck-worker"]["line"] == HANGING_LINE


@pytest.mark.slow
def test_a_hang_outside_the_loader_names_its_line(doctor, monkeypatch, capfd):
    doctor.write("train.py", DATA + "list(DataLoader(Slow(2)))\ntime.sleep(300)")
    monkeypatch.setattr(command, "_IDLE_HANG", 3)
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.chdir(doctor.folder)
    assert command.main(["train.py"]) == 124
    assert "stopped asking for batches, and was at train.py:18" in capfd.readouterr().out


def test_a_script_with_no_loader_is_told_so(doctor):
    result = doctor.run(doctor.write("other.py", "raise SystemExit(3)"))
    assert (result.status, result.loaders, result.findings) == (3, [], [])
    assert "built no DataLoader" in result.out and "exit status 3" in result.out


def test_the_time_limit_holds_with_no_loader(doctor):
    started = time.monotonic()
    result = doctor.run("--seconds", "1", "--", "sleep", "300")
    assert (result.status, result.verdict["ending"]) == (0, "time")
    assert time.monotonic() - started < 25


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "no such script: missing.py"),
        (["--seconds", "soon", "train.py"], "not a positive number"),
        (["--html", "train.py"], "is source code"),
        (["--html", "missing/report.html", "train.py"], "cannot write missing/report.html"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(doctor, arguments, complaint):
    doctor.write("train.py", "print('ran')")
    result = doctor.run(*arguments)
    assert (result.status, result.out) == (2, "") and complaint in result.err
    assert (doctor.folder / "train.py").read_text() == "print('ran')"
