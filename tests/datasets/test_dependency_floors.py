"""What fails below the floors of fsspec and filelock. `scripts/matrix` runs it at those floors."""

import errno
import functools
import http.server
import subprocess
import sys
import threading

import pytest

import stoker

pytest.importorskip("pyarrow")


def test_a_pack_that_was_opened_by_url_is_read_in_forked_workers(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path / "cache"))
    stoker.pack(range(8), tmp_path / "pack", num_workers=0)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            packed = stoker.Packed(f"http://127.0.0.1:{server.server_port}/pack")
            options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
            with stoker.DataLoader(packed, 8, **options) as loader:
                assert [batch.tolist() for batch in loader] == [list(range(8))]
            assert loader.stats().restarts == 0
        finally:
            server.shutdown()


# filelock remembers that `flock` is missing, so this runs in a process of its own.
WITHOUT_FLOCK = f"""
import fcntl, stoker

def flock(*_):
    raise OSError({errno.ENOSYS}, "Function not implemented")

fcntl.flock = flock
for _ in range(2):
    for stored in stoker.cached(range(8), "cache"), stoker.pack(range(8), "pack", num_workers=0):
        assert [stored[index] for index in range(8)] == list(range(8))
"""


def test_stores_work_on_a_file_system_without_flock(tmp_path):
    command = [sys.executable, "-c", WITHOUT_FLOCK]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
