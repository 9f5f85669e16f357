"""A throwaway Ray cluster on loopback."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator

import psutil
import ray
from ray.cluster_utils import Cluster

from stoker._backends.ray.session import on_loopback

STORE_BYTES = 600 << 20


@contextlib.contextmanager
def loopback_cluster(cpus: int, one_node: bool) -> Iterator[psutil.Process]:
    """Yields the raylet of the trainer's node. Unless `one_node`, the CPUs are on another."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder, on_loopback():
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(RAY_TMPDIR=folder, RAY_AUTH_TOKEN=secrets.token_hex(16))
        # Ray Data's workers stay warm while the other contenders have their turn.
        settings = {"kill_idle_workers_interval_ms": 0, "enable_worker_prestart": False}
        cluster = Cluster()
        try:
            head = cluster.add_node(
                num_cpus=cpus if one_node else 0,
                object_store_memory=STORE_BYTES,
                include_dashboard=False,
                _system_config=settings,
            )
            if not one_node:
                cluster.add_node(num_cpus=cpus, object_store_memory=STORE_BYTES)
            ray.init(address=cluster.address, logging_level="ERROR", log_to_driver=False)
            yield psutil.Process(head.all_processes["raylet"][0].process.pid)
        finally:
            ray.shutdown()
            cluster.shutdown()
