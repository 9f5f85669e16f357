"""This process's connection to Ray. Ray's private names are used here only."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import ray

from stoker._util.errors import StokerError
from stoker._util.patching import attribute_set, items_set

Session = tuple[int, str, str]

_connecting = threading.Lock()
_connected_pid: int | None = None
_started_here: Session | None = None


def current() -> Session | None:
    """Ask before any other call: without a connection, Ray's functions start a new Ray."""
    if _connected_pid != os.getpid() or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_node_id(), context.get_job_id()


def wait(refs: list[Any], timeout: float, count: int = 1) -> list[Any]:
    """Those that are ready, once there are `count` of them or the time is up."""
    try:
        return ray.wait(refs, num_returns=count, timeout=timeout)[0]
    except SystemError as error:
        # That is what Ray makes of an exception from one of the user's signal handlers.
        raise (error.__cause__ or error) from None


def was_started_here() -> bool:
    return _started_here == current()


def connect() -> None:
    """Use the user's `ray.init`, else the cluster that Ray finds, else a Ray of our own."""
    global _connected_pid, _started_here
    with _connecting:
        if ray.is_initialized():
            if _connected_pid != os.getpid() and _is_inherited():
                raise StokerError(
                    'backend="ray" cannot be used in a process that was forked from one that is '
                    "connected to Ray. Start the ranks with torchrun or with spawn."
                )
            _connected_pid = os.getpid()
            return
        handler = signal.getsignal(signal.SIGTERM)
        try:
            alone = not _finds_a_cluster()
            with on_loopback() if alone else contextlib.nullcontext():
                ray.init(include_dashboard=False if alone else None)
        except Exception as error:
            raise StokerError(f'backend="ray" cannot reach or start Ray: {error}') from error
        finally:
            # `ray.init` replaces the handler that saves a checkpoint on preemption.
            if callable(handler) and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
        _connected_pid = os.getpid()
        _started_here = current() if alone else None


def _is_inherited() -> bool:
    """A fork keeps the look of a connection, but not the threads that serve it."""
    from ray._private.worker import global_worker

    listener = getattr(global_worker, "listener_thread", None)
    return listener is not None and not listener.is_alive()


def _finds_a_cluster() -> bool:
    """By RAY_ADDRESS, or by the note that `ray start` leaves."""
    from ray._private.services import get_ray_address_from_environment

    return get_ray_address_from_environment(None, None) not in (None, "local")  # type: ignore[arg-type]


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray that starts in here listens on 127.0.0.1 alone, and contacts no other host.

    Left to itself it listens on the network. And even with no dashboard and no usage reports,
    it starts a reporter that queries the cloud providers' metadata addresses.
    """
    from ray._private import node, ray_constants

    if not hasattr(node.Node, "start_api_server") or not hasattr(
        ray_constants, "ENABLE_RAY_CLUSTER"
    ):
        raise StokerError(f"Ray {ray.__version__} cannot be kept off the network; call ray.init")
    variables = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        items_set(os.environ, variables),
        attribute_set(ray_constants, "ENABLE_RAY_CLUSTER", False),
        attribute_set(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield
