"""Under `stoker verify` and in `--tune`'s second run, a script neither trains nor saves."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from doctor_kit import Command

from stoker._cli.trials import results_of

# Whatever must not happen writes a file whose name begins with "saved".
START = """
import atexit, os, signal, sys, threading, time, torch, stoker
from torch.utils.data import DataLoader
from stoker._doctor.trials import tune, verify

verify.SECONDS, tune._SECONDS, tune._MOST_WORKERS = 0.4, 0.5, 1

def save(*_):
    open(f"saved-{os.getpid()}", "w").close()

atexit.register(save)
for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGALRM"):
    signal.signal(getattr(signal, name), save)
"""


class Verify(Command):
    def begin(self, source, *command):
        self.write("train.py", START + textwrap.dedent(source))
        return subprocess.Popen(
            [sys.executable, "-m", "stoker", "verify", *(command or ["train.py"])],
            cwd=self.folder,
            env=self.environment,
            text=True,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def end(self, process):
        said = process.communicate(timeout=200)[0]
        deadline = time.monotonic() + 20
        while self.survivors() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not self.survivors()
        assert not list(self.folder.glob("saved*")), said
        return process.returncode, said

    def run(self, source, *command):
        return self.end(self.begin(source, *command))


@pytest.fixture
def verify(tmp_path):
    return Verify(tmp_path)


LOOP = """
class Alarming:
    def __len__(self): return 8
    def __getitem__(self, index): return signal.raise_signal(signal.SIGALRM) or index

train, validation = DataLoader(Alarming(), 4), DataLoader(range(8), 4)
torch.save("the first weights", "last.pt")
torch.save("prepared data", "new.pt")
try:
    for batch in validation:
        save()
except BaseException:
    save()
finally:
    save()
"""


def test_a_script_that_saves_whenever_it_can(verify):
    (verify.folder / "last.pt").write_text("a week of training")
    status, said = verify.run(LOOP, "--", "sh", "-c", f"{sys.executable} train.py; touch saved")
    assert (status, said.count("identical")) == (0, 2), said
    assert "stopped where it asked for its first batch (train.py:23)" in said
    assert (verify.folder / "last.pt").read_text() == "a week of training"
    assert (verify.folder / "new.pt").exists()


OVERWRITES = """
import io, logging, pathlib, shutil, filelock, numpy as np, safetensors.torch
torch.save(1, "ck.tmp"); os.replace("ck.tmp", "replaced")
torch.save(1, open("opened", "wb"))
np.save("array.npy", [5]); assert np.load("array.npy") == [5]
pathlib.Path("config").write_text("new"); assert open("config").read() == "new"
shutil.copy("config", "copied"); open("copied", "w").close()
logging.basicConfig(filename="log"); logging.error("more")
os.write(os.open("changed", os.O_RDWR), b"new")
os.rename("rotated", "rotated.1"); assert os.path.exists("rotated.1")
pathlib.Path("removed").unlink()
safetensors.torch.save_file({"a": torch.ones(1)}, "native")
shutil.rmtree("out"); os.makedirs("out/last")
try:
    io.FileIO("raw", "w")
except PermissionError:
    pass
with filelock.FileLock("old.lock"), open(os.devnull, "w"):
    open("fresh", "w").write("a"); open("fresh", "w").write("b"); os.rename("fresh", "kept")
next(iter(DataLoader(range(8))))
"""


def test_files_from_before_the_run_stay_as_they_are(verify):
    names = "replaced opened array.npy config copied log changed rotated removed native raw"
    files = [verify.folder / name for name in [*names.split(), "out/last/model"]]
    (verify.folder / "out/last").mkdir(parents=True)
    for file in [*files, verify.folder / "old.lock"]:
        file.write_text("a week of training")
    status, said = verify.run(OVERWRITES)
    assert (status, "identical" in said) == (0, True), said
    assert [file.name for file in files if file.read_bytes() != b"a week of training"] == []
    assert (verify.folder / "kept").read_text() == "b"
    assert not (verify.folder / "ck.tmp").exists()


@pytest.mark.slow
def test_the_second_run_of_tune(verify, monkeypatch):
    monkeypatch.chdir(verify.folder)
    command = [sys.executable, verify.write("train.py", START + LOOP.replace("SIGALRM", "SIGCHLD"))]
    (result,) = results_of(command, "tune", verify.environment)
    assert result["own"] > 0
    assert not verify.survivors()
    assert not list(verify.folder.glob("saved*"))


ASKS = {
    "zip": "next(iter(stoker.Zip([stoker.DataLoader(range(8)), stoker.DataLoader(range(6))])))",
    "installed late": "loader = DataLoader(range(8)); stoker.install(); next(iter(loader))",
    "threads": """
        def train():
            next(iter(stoker.DataLoader(range(8))))
            save()
        threading.Thread(target=train).start()
        time.sleep(0.1)
        train()
    """,
    "a step before any batch": """
        loader = DataLoader(range(8))
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    """,
    "ranks": """
        def rank(number):
            os.environ.update(RANK=str(number), WORLD_SIZE="2")
            next(iter(DataLoader(range(8))))
            save()
        try:
            torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
        finally:
            save()
    """,
}


@pytest.mark.parametrize("way", ASKS)
@pytest.mark.many_cases
def test_each_way_to_ask_for_a_batch(verify, way):
    status, said = verify.run(f"{textwrap.dedent(ASKS[way])}\nsave()")
    assert (status, "identical" in said) == (0, True), said


def test_a_script_that_trains_with_no_loader(verify):
    status, said = verify.run("torch.ones(1, requires_grad=True).backward(); save()")
    assert (status, "began to train (train.py:14) without a DataLoader" in said) == (1, True), said


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the processes' libraries")
def test_a_process_that_the_hook_does_not_reach(verify):
    code = "import time, torch; time.sleep(30); open('saved', 'w')"
    status, said = verify.run("", "--", "sh", "-c", f'PYTHONPATH=. {sys.executable} -c "{code}"')
    assert (status, "hook did not reach it" in said) == (1, True), said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.many_cases
def test_a_signal_for_the_command_does_not_reach_the_script(verify, number):
    process = verify.begin("print('ready', flush=True); time.sleep(100); save()")
    assert process.stdout.readline() == "ready\n"
    os.killpg(process.pid, number)
    assert verify.end(process)[0] == (130 if number == signal.SIGINT else -number)


@pytest.mark.slow
def test_ranks_under_torchrun_with_accelerate(verify):
    pytest.importorskip("accelerate")
    source = """
        from accelerate import Accelerator
        try:
            for batch in Accelerator(cpu=True).prepare(DataLoader(range(16), 2)):
                save()
        finally:
            save()
    """
    ranks = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    status, said = verify.run(
        source, "--", "torchrun", *ranks, "--local-addr=127.0.0.1", "train.py"
    )
    assert (status, said.count("identical")) == (0, 1), said


@pytest.mark.slow
def test_lightnings_loaders_are_built_but_nothing_runs_or_is_logged(verify):
    pytest.importorskip("lightning")
    source = """
        import lightning as L
        from lightning.pytorch.callbacks import OnExceptionCheckpoint
        from lightning.pytorch.loggers import CSVLogger

        class Model(L.LightningModule):
            def train_dataloader(self): return DataLoader(list(range(8)), 2)
            def val_dataloader(self): return DataLoader(range(8), 2)
            def configure_optimizers(self): return None
            def training_step(self, batch): save()
            def validation_step(self, batch): save()
            def on_validation_end(self): save()

        callback = OnExceptionCheckpoint(".", "saved")
        L.Trainer(logger=CSVLogger("saved-logs"), callbacks=callback, max_epochs=1).fit(Model())
    """
    status, said = verify.run(source)
    assert status == 0, said
    assert "list (train.py:20): identical" in said
    assert "range (train.py:21): identical" in said


@pytest.mark.slow
def test_the_trainer_of_transformers(verify):
    pytest.importorskip("transformers")
    source = """
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Linear):
            def forward(self, x): save()

        arguments = TrainingArguments("out", report_to=[], use_cpu=True)
        Trainer(Model(1, 1), arguments, train_dataset=[{"x": [1.0]}] * 16).train()
    """
    status, said = verify.run(source)
    assert (status, said.count("identical")) == (0, 1), said
