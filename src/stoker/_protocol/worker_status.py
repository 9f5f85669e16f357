"""A few shared integers that tell the trainer what a worker is doing, even once it is dead."""

from stoker._native import native
from stoker._util.events import row_observers

# Stand-ins for a row, where a worker is not inside one sample.
WHOLE_BATCH, COLLATING, SENDING, STARTING = -1, -2, -3, -4
TASK_IDS = 1 << 31  # Ids wrap around here.
_ROW_BIAS = 8
_OFFERS = 64
_STOP, _REST, _FIRST_OFFER, _FIRST_THREAD = 0, 1, 2, 2 + _OFFERS
# A thread's cells: its mark, then the mark at which it last opened a file, and that file's path.
_FILE_MARK, _PATH_LENGTH, _PATH, _THREAD_CELLS = 1, 2, 3, 64
_PATH_BYTES = 8 * (_THREAD_CELLS - _PATH)


class Stopped(BaseException):
    """The trainer wants no more batches. Not an Exception, so that no dataset catches it."""


class BusyRow(tuple[int, int]):
    """The task and the row that a thread is busy with."""

    file = ""  # The last that it has opened for this row,
    last_file = ""  # and for any.


class WorkerStatus:
    """One worker's cells: a stop flag, the rows and tasks on offer, then each thread's."""

    def __init__(self, memory: memoryview) -> None:
        self._bytes, self._cells = memory, memory.cast("q")

    @staticmethod
    def size(threads: int) -> int:
        return 8 * (_FIRST_THREAD + (1 + threads) * _THREAD_CELLS)

    @staticmethod
    def mark(task: int, row: int) -> int:
        return task << 32 | row + _ROW_BIAS

    def current_mark(self, thread: int) -> int:
        return self._cells[_FIRST_THREAD + thread * _THREAD_CELLS]

    def note_file(self, path: str, thread: int) -> int:
        """Note the end of a path that a thread opens, and return the thread's mark."""
        cells, at = self._cells, _FIRST_THREAD + thread * _THREAD_CELLS
        text, start = path.encode("utf-8", "replace")[-_PATH_BYTES:], 8 * (at + _PATH)
        self._bytes[start : start + len(text)] = text
        cells[at + _PATH_LENGTH], cells[at + _FILE_MARK] = len(text), cells[at]
        return cells[at]

    def enter(self, task: int, row: int, thread: int = 0) -> None:
        cells = self._cells
        if cells[_STOP]:
            raise Stopped
        cells[_FIRST_THREAD + thread * _THREAD_CELLS] = task << 32 | row + _ROW_BIAS
        if row_observers:
            for observer in row_observers:
                observer.on_row_begin(task, row, thread)

    def leave(self, thread: int = 0) -> None:
        self._cells[_FIRST_THREAD + thread * _THREAD_CELLS] = 0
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
        """The `BusyRow` of each busy thread."""
        found: list[tuple[int, int]] = []
        for at in range(_FIRST_THREAD, len(self._cells), _THREAD_CELLS):
            mark, file_mark, length = self._cells[at : at + _PATH]
            if mark:
                found.append(one := BusyRow((mark >> 32, (mark & 0xFFFFFFFF) - _ROW_BIAS)))
                one.last_file = str(self._bytes[8 * (at + _PATH) :][:length], "utf-8", "replace")
                one.file = one.last_file if file_mark == mark else ""
        return sorted(found)
