"""A few shared integers that tell the trainer what a worker is doing, even once it is dead."""

from stoker._native import native
from stoker._util.events import row_observers

# Stand-ins for a row, where a worker is not inside one sample.
WHOLE_BATCH, COLLATING, SENDING, STARTING = -1, -2, -3, -4
TASK_IDS = 1 << 31  # Ids wrap around here.
_ROW_BIAS = 8
_OFFERS = 64
_STOP, _REST, _FIRST_OFFER, _FIRST_THREAD = 0, 1, 2, 2 + _OFFERS


class Stopped(BaseException):
    """The trainer wants no more batches. Not an Exception, so that no dataset catches it."""


class WorkerStatus:
    """One worker's cells: a stop flag, the rows and tasks on offer, then one for each thread."""

    def __init__(self, memory: memoryview) -> None:
        self._cells = memory.cast("q")

    @staticmethod
    def size(threads: int) -> int:
        return 8 * (_FIRST_THREAD + 1 + threads)

    def enter(self, task: int, row: int, thread: int = 0) -> None:
        cells = self._cells
        if cells[_STOP]:
            raise Stopped
        cells[_FIRST_THREAD + thread] = task << 32 | row + _ROW_BIAS
        if row_observers:
            for observer in row_observers:
                observer.on_row_begin(task, row, thread)

    def leave(self, thread: int = 0) -> None:
        self._cells[_FIRST_THREAD + thread] = 0
        for observer in row_observers:
            observer.on_thread_idle(thread)

    def offer(self, task: int) -> bool:
        """Before a task is sent: let either side `take` it. False if that cannot be done."""
        cell = _FIRST_OFFER + task % _OFFERS
        if self._cells[cell] or native.core() is None:
            return False
        self._cells[cell] = task
        return True

    def take(self, task: int) -> bool:
        """True only for the first to ask: the worker to start it, or the trainer to move it."""
        return native.clear_if_equal(self._cells, _FIRST_OFFER + task % _OFFERS, task)

    def offer_rest(self, task: int, row: int) -> None:
        """In the worker, ahead of loading a row: let either side take the task's later rows."""
        self._cells[_REST] = task << 32 | row

    def take_rest(self, task: int, row: int) -> bool:
        """True only for the first to ask: the worker to go on, or the trainer to move them."""
        return native.clear_if_equal(self._cells, _REST, task << 32 | row)

    def stop(self) -> None:
        self._cells[_STOP] = 1

    def activity(self) -> list[tuple[int, int]]:
        """The (task, row) of each busy thread."""
        marks = self._cells[_FIRST_THREAD:].tolist()
        return sorted((mark >> 32, (mark & 0xFFFFFFFF) - _ROW_BIAS) for mark in marks if mark)
