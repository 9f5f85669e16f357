import contextlib
import multiprocessing
import os
import socket
import sqlite3
import sys
import threading
import time
import types

import pytest

from stoker._inspect.handles import fragile_handles, reopen_read_files
from stoker._system.stacks import arm_stack_dumps, request_stack, waits_on_own_lock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@contextlib.contextmanager
def child(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def soon(condition, seconds=20):
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        time.sleep(0.01)
    return condition()


def open_hdf5(folder):
    return pytest.importorskip("h5py").File(folder / "a.h5", "w")


@pytest.mark.parametrize(
    "opener", [open_hdf5, lambda folder: sqlite3.connect(folder / "a"), lambda _: socket.socket()]
)
def test_a_fragile_handle_is_named_while_open(opener, tmp_path):
    handle = opener(tmp_path)
    roots = {"dataset": types.SimpleNamespace(store={"db": handle})}
    assert 'dataset.store["db"]' in fragile_handles(roots)
    handle.close()
    assert fragile_handles(roots) is None


def test_a_child_reads_a_deleted_file_at_its_own_offset(tmp_path):
    (tmp_path / "a").write_bytes(b"0123456789")
    with open(tmp_path / "a", "rb", buffering=0) as file:
        (tmp_path / "a").unlink()
        file.seek(3)

        def read():
            reopen_read_files({})
            os._exit(file.read(4) != b"3456" or os.get_inheritable(file.fileno()))

        with child(read) as process:
            process.join()
            assert process.exitcode == 0
        assert file.read(2) == b"34"


def test_an_inherited_lock_is_told_from_other_waits():
    lock, shared = threading.Lock(), multiprocessing.get_context("fork").Lock()
    with lock, shared:
        with child(lock.acquire) as process:
            assert soon(lambda: waits_on_own_lock(process.pid))
        for wait in (shared.acquire, lambda: time.sleep(60), lambda: lock.acquire(timeout=60)):
            with child(wait) as process:
                assert not soon(lambda: waits_on_own_lock(process.pid), 0.2)


def test_a_stuck_child_gives_its_stack(tmp_path):
    def stuck_here():
        time.sleep(0.1)  # A request before this must not kill it.
        arm_stack_dumps(os.open(tmp_path / "stack", os.O_WRONLY | os.O_CREAT))
        time.sleep(60)

    with child(stuck_here) as process:
        assert soon(lambda: request_stack(process.pid))
        assert soon(lambda: "stuck_here" in (tmp_path / "stack").read_text())
