"""The Ray actor. It imports torch only with its first dataset, so that it answers at once."""

import os
import socket
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from stoker._backends.ray.node_monitor import Traces
from stoker._protocol.worker_status import STARTING

if TYPE_CHECKING:
    from stoker._backends.ray.service import Service

INBOX = "inbox"  # The concurrency group of `announce`.


class Identity(NamedTuple):
    """Where an actor runs."""

    pid: int
    node: str
    host: str

    def place(self) -> str:
        return f"node {self.node[:8]} ({self.host})"


class StokerWorker:
    """Serves one epoch after another. Calls are numbered, and each epoch's follow its `install`."""

    def __init__(self) -> None:
        self._service: Service | None = None
        self._traces: Traces | None = None
        self._accepted = 0
        self._announced: dict[int, list[bytes]] = {}

    def hello(self) -> Identity:
        return Identity(os.getpid(), ray.get_runtime_context().get_node_id(), socket.gethostname())

    def install(
        self, known_as: Identity, number: int, name: str, threads: int, setting: Any, payload: Any
    ) -> Any:
        """Set an epoch up. `known_as` is the answer to `hello`, once the trainer has that."""
        self.release()
        self._accepted = number
        self._traces = Traces(name, threads)
        self._traces.status.enter(0, STARTING)
        from stoker._backends.ray.service import Service
        from stoker._transport.serialization import serialize_for_other_hosts

        serialize_for_other_hosts()
        self._service = Service(self._traces.status, self._look_ahead)
        return self._service.set_up(setting, payload, known_as.place())

    def work(self, number: int, commands: list[bytes]) -> Any:
        """The answer to `commands`, or None if Ray has restarted this actor since `install`."""
        if self._service is None or number > self._accepted + 1:
            return None
        if number > self._accepted:
            self._accept(commands)
        for announced in list(self._announced):  # A copy, since another thread adds to it.
            if announced <= number:
                del self._announced[announced]
        return self._service.answer()

    def announce(self, number: int, commands: list[bytes]) -> None:
        """Runs beside `work`, so that the dataset's threads can start on later batches."""
        self._announced[number] = commands

    def _look_ahead(self) -> None:
        while (commands := self._announced.get(self._accepted + 1)) is not None:
            self._accept(commands)

    def _accept(self, commands: list[bytes]) -> None:
        assert self._service is not None
        self._accepted += 1
        self._service.accept(commands)

    def release(self) -> None:
        """Drop the dataset, and keep the imports."""
        service, traces = self._service, self._traces
        self._service = self._traces = None
        if service is not None:
            service.close()
        if traces is not None:
            traces.close()
