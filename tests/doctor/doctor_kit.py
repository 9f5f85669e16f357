"""Two ways to run a job under the doctor: forked from the test, and through the command line."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import uuid
import warnings
import weakref
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch

import stoker
from stoker._doctor import trace
from stoker._doctor.agent import patches
from stoker._doctor.report import Report
from stoker._doctor.run import Run
from stoker._doctor.watch import Watch
from stoker._launch.process import end_processes

LOADERS = {"stock": torch.utils.data.DataLoader, "stoker": stoker.DataLoader}


def _run_watched(folder, job):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork", force=True)
    with patches.activated(folder):
        job()


def _end(process):
    if process.is_alive():
        root = psutil.Process(process.pid)
        end_processes([root, *root.children(recursive=True)], grace=0.5)
    process.join()


def examine(*jobs, until_hung=False):
    """Run jobs side by side under the real agent. A fork spares each of them torch's import."""
    watches = {}
    with ExitStack() as stack:
        for job in jobs:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            trace.prepare(folder)
            context = multiprocessing.get_context("fork")
            process = context.Process(target=_run_watched, args=(folder, job))
            process.start()
            stack.callback(_end, process)
            watches[process] = Watch(Run("job"), folder, process.pid)
        running = dict(watches)
        while running:
            next(iter(running)).join(0.1)
            for process, watch in list(running.items()):
                watch.tick()
                if not process.is_alive() or (until_hung and watch.is_hung):
                    running.pop(process).conclude()
                    watch.run.status = process.exitcode
    for watch in watches.values():
        assert not watch.run.troubles
    return [Report(watch.run) for watch in watches.values()]


def codes(report):
    return [finding.code for finding in report.findings]


class Command:
    """`stoker doctor` in a folder of its own. A mark in the environment finds what it started."""

    def __init__(self, folder):
        # Not below `folder`, where the path of torch's Unix socket may be too long.
        self.folder, self.temporary = folder, Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.temporary, ignore_errors=True)
        self.mark = uuid.uuid4().hex
        self.environment = os.environ | {
            "DOCTOR_TEST": self.mark,
            "TMPDIR": str(self.temporary),
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONWARNINGS": "ignore",
        }

    def write(self, name, source):
        (self.folder / name).write_text(textwrap.dedent(source), encoding="utf-8")
        return name

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "stoker", "doctor", "--json", "report.json", *arguments]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment, text=True, **(pipes | options)
        )

    def finish(self, process):
        out, err = process.communicate(timeout=200)
        assert not self.survivors()
        assert not list(self.temporary.glob("stoker-doctor-*"))
        path = self.folder / "report.json"
        report = json.loads(path.read_text()) if path.exists() else {}
        assert "measurement failed" not in str(report), report["verdict"]
        found = {finding["code"]: finding for finding in report.get("findings", ())}
        return SimpleNamespace(status=process.returncode, out=out, err=err, found=found, **report)

    def run(self, *arguments):
        return self.finish(self.start(*arguments))

    def survivors(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("DOCTOR_TEST") == self.mark
        ]
