"""Runs many checks in one child process, or in several ranks, since frameworks import slowly.

A file in `jobs/` defines functions named `check_*` and ends with `run_checks(globals())`. A test
file turns each into a test with `tests_of`.
"""

import ast
import contextlib
import datetime
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
STOKER_RUN = ("-m", "stoker", "run")


def python(*arguments, cwd=None, env=None, typed="", seconds=200):
    """Run Python to its end, and leave nothing of it behind."""
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    base = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | base | (env or {}),
        text=True,
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )
    try:
        output, errors = process.communicate(typed, seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


@functools.cache
def _outcomes(job, launcher):
    with tempfile.TemporaryDirectory() as folder:
        done = python(*launcher, HERE / "jobs" / job, cwd=folder, env={"HF_HOME": folder})
        files = Path(folder).glob("outcomes-*.json")
        return [json.loads(file.read_text()) for file in files], done.stderr


def tests_of(job, *packages, launcher=()):
    body = ast.parse((HERE / "jobs" / job).read_text()).body
    names = [node.name for node in body if getattr(node, "name", "").startswith("check_")]

    @pytest.mark.xdist_group(job)
    @pytest.mark.parametrize("check", names)
    def test(check):
        for package in packages:
            if find_spec(package) is None:
                pytest.skip(f"needs {package}")
        ranks, errors = _outcomes(job, launcher)
        assert ranks, errors
        for outcomes in ranks:
            if failure := outcomes.get(check, f"it did not run:\n{errors[-3000:]}"):
                pytest.fail(failure, pytrace=False)

    return test


tests_of.__test__ = False


def run_checks(namespace, ranks=1):
    """Names given on the command line choose among the checks."""
    checks = {name: check for name, check in namespace.items() if name.startswith("check_")}
    checks = {n: c for n, c in checks.items() if all(part in n for part in sys.argv[1:])}
    if ranks == 1:
        return _run(checks, 0, 1)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_run, args=(checks, rank, ranks)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return None


def _run(checks, rank, ranks):
    import torch.distributed as dist

    outcomes, top = {}, Path.cwd()
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        store = dist.FileStore(str(top / "store"), ranks)
        patience = datetime.timedelta(seconds=90)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=patience)
    for name, check in checks.items():
        (top / name).mkdir(exist_ok=True)
        os.chdir(top / name)
        try:
            check()
            outcomes[name] = None
        except Exception:
            outcomes[name] = traceback.format_exc()
            print(f"FAILED {name}\n{outcomes[name]}", file=sys.stderr)
        (top / f"outcomes-{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name] and ranks > 1:
            break  # The ranks are out of step.


def same(got, expected):
    assert got == expected, f"\n     got {got}\nexpected {expected}"


def of_all_ranks(value):
    import torch.distributed as dist

    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def runs_on_stoker(iterator):
    return type(iterator).__module__.startswith("stoker._engine")
