"""Whole programs: guarded and unguarded scripts, `python -c`, and a Jupyter kernel."""

import os
import sys

import pytest
from loader_kit import all_end, python

DEFINITIONS = """
import collections, dataclasses, os, sys, torch
from stoker import DataLoader

Pair = collections.namedtuple("Pair", "value pid")
SCALE = 3

class Broken(ValueError):
    pass

@dataclasses.dataclass
class Batch:
    pairs: list

class Cell(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if index < 0:
            raise Broken("negative")
        return Pair(index * SCALE, os.getpid())

def check(scale, **options):
    options = {"num_workers": 2, "multiprocessing_context": "spawn", **options}
    batches = list(loaders.append(DataLoader(Cell(), 4, **options)) or loaders[-1])
    assert all(type(batch) is Pair for batch in batches)
    assert torch.cat([b.value for b in batches]).tolist() == [n * scale for n in range(8)]
    custom = DataLoader(Cell(), 4, collate_fn=lambda pairs: Batch(pairs), **options)
    assert [type(batch) for batch in custom] == [Batch, Batch]
    try:
        list(DataLoader(Cell(), sampler=[-1], **options))
    except Broken:
        return
    raise AssertionError("no error")

loaders = []
"""
COUNT_RUNS = """
with open(__file__ + ".runs", "a") as runs:
    runs.write("x")
assert os.path.getsize(runs.name) < 9, "the script multiplies"
"""


def run_script(tmp_path, text):
    (tmp_path / "train.py").write_text(DEFINITIONS + COUNT_RUNS + text)
    result = python("train.py", cwd=tmp_path)
    return result, (tmp_path / "train.py.runs").stat().st_size


@pytest.mark.slow
def test_a_guarded_script_is_imported_once_and_its_settings_hold(tmp_path):
    result, runs = run_script(
        tmp_path,
        """
import decimal
decimal.MY_SETTING = 7

def setting(_samples):
    return decimal.MY_SETTING

if __name__ == "__main__":
    check(3)
    check(3, multiprocessing_context="forkserver")
    loader = DataLoader(Cell(), 4, collate_fn=setting, num_workers=2,
                        multiprocessing_context="spawn")
    assert list(loader) == list(loader) == [7, 7]
""",
    )
    assert runs == 2
    assert result.stderr == ""


@pytest.mark.slow
def test_an_unguarded_script_runs_once_and_may_exit_in_mid_epoch(tmp_path):
    result, runs = run_script(
        tmp_path,
        """
check(3)
SCALE = 5
check(5, multiprocessing_context="forkserver")

import psutil, time
class Slow(Cell):
    def __getitem__(self, index):
        return time.sleep(500) if index else 0

left = [
    iter(DataLoader(Slow(), num_workers=2, multiprocessing_context=way, persistent_workers=kept))
    for way in ("fork", "spawn") for kept in (False, True)
]
assert [next(batches) for batches in left] == [0] * 4
print(*(child.pid for child in psutil.Process().children(recursive=True)))
""",
    )
    assert runs == 1
    assert result.stderr == ""
    assert all_end([int(child) for child in result.stdout.split()])


@pytest.mark.slow
def test_a_module_of_a_package_run_with_dash_m(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.py").write_text("SCALE = 4")
    guard = "from .config import SCALE\nif '__main__' == __name__:\n    check(4)\n"
    (tmp_path / "project/train.py").write_text(DEFINITIONS + guard)
    assert python("-m", "project.train", cwd=tmp_path).stderr == ""


@pytest.mark.slow
def test_output_buffered_before_a_fork_is_printed_once_and_a_workers_is_not_lost():
    program = """
print("before", end=" ")
list(DataLoader(Cell(), 8, num_workers=2, collate_fn=lambda _: print("worker", end=" ")))
check(3)
"""
    assert sorted(python("-c", DEFINITIONS + program).stdout.split()) == ["before", "worker"]


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client.manager")
    kernel = manager.KernelManager(
        transport="ipc", ip=str(tmp_path_factory.mktemp("kernel") / "socket")
    )
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython"))})
    client = kernel.client()
    client.start_channels()
    client.wait_for_ready(120)

    def run_cell(code):
        messages = []
        reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        assert "StokerWarning" not in str(messages)

    yield run_cell
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("platform", "context"), [("", "fork"), ("", "spawn"), ("portable-nofork", None)]
)
@pytest.mark.slow
def test_a_notebooks_classes_and_their_later_edits_reach_the_workers(run_cell, platform, context):
    run_cell(f"import os; os.environ['STOKER_PLATFORM'] = {platform!r}")
    run_cell(DEFINITIONS)
    run_cell(f"check(3, multiprocessing_context={context!r})")
    run_cell(
        "class Cell(Cell):\n"
        "    def __getitem__(self, index):\n"
        "        return super().__getitem__(2 * index)"
    )
    run_cell(f"SCALE = 5; check(10, multiprocessing_context={context!r})")
