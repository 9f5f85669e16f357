"""A simulated drive whose bandwidth all processes share, for files and for packs."""

from __future__ import annotations

import multiprocessing
import os
import time
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from benchmarks import workloads

BYTES_PER_SECOND = 60e6
_free_at = multiprocessing.get_context("fork").Value("d", 0.0)


def transfer(size: int) -> None:
    with _free_at.get_lock():
        done = _free_at.value = max(_free_at.value, time.monotonic()) + size / BYTES_PER_SECOND
    time.sleep(max(0.0, done - time.monotonic()))


class CappedFeatures(workloads.Features):
    """The `features` job, at the drive's speed."""

    def __init__(self) -> None:
        super().__init__(workloads.build("features").folder)

    def read(self, name: str) -> Any:
        tensor = super().read(name)
        transfer(tensor.nbytes)
        return tensor


class CappedDrive(LocalFileSystem):
    """capped:///path is /path, at the drive's speed."""

    protocol = "capped"

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return os.fspath(path).removeprefix("capped://")

    def get_file(self, source: str, target: str, **options: Any) -> None:
        with open(source, "rb") as remote, open(target, "wb") as local:
            while chunk := remote.read(1 << 22):
                transfer(len(chunk))
                local.write(chunk)


fsspec.register_implementation("capped", CappedDrive)
