import os
import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest

from stoker._launch.hooks import after_import

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")

LAUNCHER = """
import argparse, sys
from stoker._launch import hooks, process, target

parser = argparse.ArgumentParser()
parser.add_argument("--hook", default="marks:first")
parser.add_argument("--how", default="child")
options, command = target.parse(parser, sys.argv[1:])
environment = hooks.hooked_environment(options.hook)
if options.how == "become":
    process.become(command, environment)
with process.CommandProcess(command, environment) as child:
    while child.wait(0.1) is None:
        pass
sys.exit(child.status)
"""
MARKS = """
import sys
from stoker._launch.hooks import after_import

seen = []
def first():
    after_import("colorsys", lambda: seen.append("first"))
def second():
    after_import("colorsys", lambda: seen.append("second"))
"""
SCRIPT = """
import importlib.util, marks, multiprocessing, sitecustomize, sys

def show():
    importlib.util.find_spec("colorsys")
    assert not marks.seen
    import colorsys
    assert type(colorsys.__loader__).__name__ == "SourceFileLoader"
    print(marks.seen, sitecustomize.OWN, flush=True)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=show)
    worker.start()
    worker.join()
    print(sys.argv[1:], input())
    sys.exit(7)
"""
COUNTING = """
import os, signal, sys, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
print(os.getpid(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(got))
"""


@pytest.fixture
def launch(tmp_path):
    files = {"launcher": LAUNCHER, "marks": MARKS, "script": SCRIPT, "counting": COUNTING}
    for name, text in {**files, "sitecustomize": "OWN = 'kept'"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return lambda *arguments: subprocess.Popen(
        [sys.executable, "launcher.py", *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    )


@pytest.mark.parametrize("how", ["child", "become"])
@pytest.mark.parametrize(
    "target", [["script.py"], ["-m", "script"], ["--", "env", sys.executable, "script.py"]]
)
@pytest.mark.many_cases
def test_everything_passes_through_and_every_process_is_hooked(launch, how, target):
    process = launch("--how", how, *target, "--hook", "a b", "--", "-m")
    output, errors = process.communicate("typed\n")
    assert output == "['first'] kept\n['--hook', 'a b', '--', '-m'] typed\n"
    assert (errors, process.returncode) == ("", 7)


def test_a_python_without_stoker_or_wrapt_is_hooked(launch, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    process = launch("--how=become", "--", str(tmp_path / "bare/bin/python"), "script.py")
    assert process.communicate("\n") == ("['first'] kept\n[] \n", "")


def test_a_failing_hook_breaks_no_import(tmp_path, monkeypatch, capsys):
    (tmp_path / "imported_late.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("imported_late", lambda: 1 / 0)
    after_import("imported_late", lambda: seen.append(sys.modules["imported_late"].VALUE))
    assert __import__("imported_late").VALUE == 3 and seen == [3]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_launchers_nest(launch):
    process = launch("launcher.py", "--hook=marks:second", "--how=become", "script.py")
    assert process.communicate("\n")[0].startswith("['first', 'second'] kept")


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(launch, send):
    with launch("counting.py") as process:
        process.stdout.readline()
        while len(psutil.Process(process.pid).children()) < 2:
            time.sleep(0.01)
        send(process.pid, signal.SIGINT)
        assert process.wait(30) == 11


def test_the_command_does_not_outlive_a_killed_launcher(launch):
    with launch("counting.py") as process:
        process.stdout.readline()
        while len(psutil.Process(process.pid).children()) < 2:
            time.sleep(0.01)
        process.kill()
        assert process.communicate(timeout=30) == ("", "")  # Returns when no process has the pipes.


@pytest.mark.parametrize(
    ("target", "said"),
    [([], "nothing to run"), (["x.py"], "no such script"), (["--", "x.py"], "leave out --")],
)
def test_a_missing_target_is_named(launch, target, said):
    process = launch(*target)
    assert said in process.communicate()[1]
    assert process.returncode == 2
