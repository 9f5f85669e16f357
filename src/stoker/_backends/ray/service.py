"""One epoch inside an actor: the engine's worker loop, and its link to the trainer."""

import contextlib
import functools
import gc
import pickle
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker._backends.local import process_setup, wire
from stoker._backends.ray import environment, paths, payload
from stoker._file_cache.location import open_on_node
from stoker._protocol.messages import Allowance, CannotStart, Note, Reply, Retiring
from stoker._protocol.worker_status import WorkerStatus
from stoker._system.memory import anonymous_bytes, free_heap_bytes
from stoker._transport.segment import Segment
from stoker._util import errors
from stoker._util.patching import items_set
from stoker._util.torch_private import collate_map
from stoker._worker.worker_loop import WorkerLoop

# Each reply with the paths that it names and the node lacks; then each reply's batch, if large.
Answer = tuple[bytes, list[np.ndarray | None]]

ANY_JOB = -1  # In a note that is about the actor, and not about one loader.
_MOST_LEFTOVERS = 512 << 20
_least_held: int | None = None


@functools.cache
def _settle_in() -> None:
    process_setup.keep_heap_warm()
    gc.freeze()  # The collection after each epoch then passes over torch's own objects.


def _leftovers() -> int:
    """What earlier epochs left in globals. A local worker sheds that by ending."""
    global _least_held
    held = anonymous_bytes() - free_heap_bytes()
    _least_held = held if _least_held is None else min(_least_held, held)
    return held - _least_held


class Service:
    """A worker loop inside an actor, for one loader's epoch."""

    def __init__(self, status: WorkerStatus, look_ahead: Callable[[], None]) -> None:
        self._status = status
        self._look_ahead = look_ahead
        self._worker_loop: WorkerLoop | None = None
        self._shared: list[Any] = []
        self._steps: deque[int] = deque()  # For each call that is accepted and not yet answered.
        self._replies: list[tuple[Reply, list[str]]] = []
        self._batches: list[np.ndarray | None] = []
        self._undo = contextlib.ExitStack()

    def set_up(self, setting: bytes, shipment: Any, place: str) -> Answer:
        _settle_in()
        if _least_held is not None and (growth := _leftovers()) > _MOST_LEFTOVERS:
            self.send(Retiring(growth))
            return self._take_answer()
        warnings: list[str] = []
        errors.redirect_warnings(warnings.append)
        try:
            environment.enter(pickle.loads(setting), self._undo)
            specs, rules, self._shared, places = payload.load(shipment)
            self._undo.enter_context(items_set(collate_map, rules))
        except Exception as error:
            self.send(CannotStart(payload.explain_failure(error, place, traceback.format_exc())))
            return self._take_answer()
        refusal, doubt = paths.check(places.values(), place)
        if refusal is not None:
            self.send(CannotStart(refusal))
            return self._take_answer()
        for text in warnings:
            self.send(Note(ANY_JOB, 0, "warning", text))
        if doubt is not None:
            self.send(Note(ANY_JOB, 0, "unseen folder", doubt))
        process_setup.use_one_core()
        for spec in specs:
            spec.cache = spec.node_cache and open_on_node(*spec.node_cache)
        self._status.leave()
        self._worker_loop = WorkerLoop(specs, self._status, self)
        return self._take_answer()

    def accept(self, commands: list[bytes]) -> None:
        steps = 0
        for data in commands if self._worker_loop is not None else ():
            assert self._worker_loop is not None
            command = wire.decode(data)[0]
            if isinstance(command, payload.Refresh):
                command.apply(self._shared)
            else:
                self._worker_loop.accept(command)
                steps += not isinstance(command, Allowance)
        self._steps.append(steps)

    def answer(self) -> Answer:
        """Carry out the commands of the oldest call."""
        for _ in range(self._steps.popleft()):
            if self._worker_loop is not None and self._worker_loop.has_work():
                self._worker_loop.step()
        return self._take_answer()

    def _take_answer(self) -> Answer:
        answer = pickle.dumps(self._replies, 4), self._batches
        self._replies, self._batches = [], []
        return answer

    def poll(self) -> None:
        self._look_ahead()

    def allocate(self, nbytes: int) -> Segment:
        """From the heap, which stays warm. Ray copies the batch to its object store."""
        return Segment(np.empty(nbytes, np.uint8).data)

    def send(self, reply: Reply, memory: Segment | None = None) -> None:
        serialized, batch = getattr(reply, "serialized", None), None
        if serialized is not None and serialized.inline is None and memory is not None:
            batch = np.frombuffer(memory.view, np.uint8, serialized.nbytes)
        self._replies.append((reply, paths.missing_here(reply)))
        self._batches.append(batch)

    def close(self) -> None:
        worker_loop, self._worker_loop = self._worker_loop, None
        if worker_loop is not None:
            worker_loop.close()
        del worker_loop
        self._shared = []
        self._undo.close()
        gc.collect()
        _leftovers()
