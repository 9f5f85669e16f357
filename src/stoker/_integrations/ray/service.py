"""One epoch inside an actor: the engine's runner, and its link to the trainer."""

import contextlib
import functools
import gc
import pickle
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker import _errors
from stoker._engine.board import Board
from stoker._engine.local import hygiene, wire
from stoker._engine.messages import Allowance, CannotStart, Note, Reply, Retiring
from stoker._engine.runner import Runner
from stoker._integrations.ray import paths, payload, surroundings
from stoker._integrations.ray.actor import ANY_JOB
from stoker._probes.memory import anonymous_bytes, free_heap_bytes
from stoker._transport.segment import Segment

# Each reply with the paths that it names and the node lacks; then each reply's batch, if large.
Answer = tuple[bytes, list[np.ndarray | None]]

_MOST_LEFTOVERS = 512 << 20
_least_held: int | None = None


@functools.cache
def _settle_in() -> None:
    hygiene.keep_heap_warm()
    gc.freeze()  # The collection after each epoch then passes over torch's own objects.


def _leftovers() -> int:
    """What earlier epochs left in globals. A local worker sheds that by ending."""
    global _least_held
    held = anonymous_bytes() - free_heap_bytes()
    _least_held = held if _least_held is None else min(_least_held, held)
    return held - _least_held


class Service:
    def __init__(self, board: Board, look_ahead: Callable[[], None]) -> None:
        self._board = board
        self._look_ahead = look_ahead
        self._runner: Runner | None = None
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
        _errors.redirect_warnings(warnings.append)
        try:
            surroundings.enter(pickle.loads(setting), self._undo)
            contents = payload.load(shipment, self._undo)
        except Exception as error:
            self.send(CannotStart(payload.explain_failure(error, place, traceback.format_exc())))
            return self._take_answer()
        refusal, doubt = paths.check(contents.places, place)
        if refusal is not None:
            self.send(CannotStart(refusal))
            return self._take_answer()
        for text in warnings:
            self.send(Note(ANY_JOB, 0, "warning", text))
        if doubt is not None:
            self.send(Note(ANY_JOB, 0, "unseen folder", doubt))
        hygiene.use_one_core(hygiene.find_thread_pools())
        self._board.leave()
        self._shared = contents.shared
        self._runner = Runner(contents.jobs, self._board, self)
        return self._take_answer()

    def accept(self, commands: list[bytes]) -> None:
        steps = 0
        for data in commands if self._runner is not None else ():
            assert self._runner is not None
            command = wire.decode(data)[0]
            if isinstance(command, payload.Refresh):
                command.apply(self._shared)
            else:
                self._runner.accept(command)
                steps += not isinstance(command, Allowance)
        self._steps.append(steps)

    def answer(self) -> Answer:
        """Carry out the commands of the oldest call."""
        for _ in range(self._steps.popleft()):
            if self._runner is not None and self._runner.has_work():
                self._runner.step()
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
        parcel, batch = getattr(reply, "parcel", None), None
        if parcel is not None and parcel.inline is None and memory is not None:
            batch = np.frombuffer(memory.view, np.uint8, parcel.nbytes)
        self._replies.append((reply, paths.missing_here(reply)))
        self._batches.append(batch)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()
        del runner
        self._shared = []
        self._undo.close()
        gc.collect()
        _leftovers()
