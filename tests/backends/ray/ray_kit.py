"""A Ray cluster of several nodes on loopback, and datasets that its actors can import."""

import contextlib
import os
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch.utils.data import Dataset

# Actors get this path, and import the local tests that test_ray_shared.py adopts.
sys.path += sorted({str(t.parent) for t in Path(__file__).parents[2].rglob("test_loader_*.py")})

STORE_BYTES = 100 << 20
CPUS_A_NODE, NODES = 2, 2
CPUS = CPUS_A_NODE * NODES
# Else only `atexit` holds a stopped node. Python 3.13 clears that in a forked process, where
# freeing the node's gRPC client is a segfault.
_EVERY_NODE = []


@contextlib.contextmanager
def ray_home():
    """The environment of a Ray that leaves nothing behind, and that no other Ray can find."""
    folder = tempfile.mkdtemp(prefix="ray")  # Short, since it holds Unix sockets.
    try:
        yield {
            "RAY_TMPDIR": folder,
            "STOKER_CACHE_DIR": folder,
            "STOKER_STALL_SECONDS": "200",  # On busy cores, actors take over 30 s to start.
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(STORE_BYTES),
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RES_OPTIONS": "attempts:0",  # torch's TCPStore asks DNS for the name of 127.0.0.1.
            "RAY_memory_monitor_refresh_ms": "0",
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Cluster:
    """The trainer sits on a head with no CPUs, so every batch crosses from another node."""

    def __init__(self):
        import ray
        from ray import cluster_utils

        from stoker._backends.ray.session import on_loopback

        with contextlib.ExitStack() as stack:
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            stack.enter_context(mock.patch.object(sys, "excepthook", sys.excepthook))
            stack.enter_context(mock.patch.dict(os.environ, stack.enter_context(ray_home())))
            for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_ADDRESS"))]:
                del os.environ[name]
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
            stack.enter_context(on_loopback())
            self._cluster = cluster_utils.Cluster()
            stack.callback(self._cluster.shutdown)
            head = self._cluster.add_node(
                num_cpus=0,
                object_store_memory=2 * STORE_BYTES,
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
                _system_config={"health_check_period_ms": 500, "health_check_initial_delay_ms": 0},
            )
            _EVERY_NODE.append(head)
            self.address = self._cluster.address
            ray.init(address=self.address, log_to_driver=False)
            stack.callback(ray.shutdown)
            # Only now, or an older Ray may attach the trainer to one of these.
            for _ in range(NODES):
                self.add_node()
            self.close = stack.pop_all().close

    def add_node(self, **options):
        node = self._cluster.add_node(
            num_cpus=CPUS_A_NODE, object_store_memory=STORE_BYTES, **options
        )
        _EVERY_NODE.append(node)
        return node

    def kill_node(self, node_id):
        """By the ids of the processes that were started for it. Its workers end with them."""
        (node,) = (node for node in self._cluster.worker_nodes if node.node_id == node_id)
        self._cluster.remove_node(node, allow_graceful=False)


def node_id(_index=None):
    import ray

    return ray.get_runtime_context().get_node_id()


class Files(Dataset):
    """Sample `i` is the number in the file named `i`."""

    def __init__(self, folder, length=8):
        self.folder = Path(folder)
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return int((self.folder / str(index)).read_text())
