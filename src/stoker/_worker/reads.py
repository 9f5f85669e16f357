"""Noting the files that each sample opens, so that an error, a stall or a crash can name them.

It sees the calls that the libraries' modules declare as readers, Python's `open` among them.
"""

import _io
import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sized
from pathlib import PurePath
from time import perf_counter
from traceback import walk_tb
from types import ModuleType
from typing import Any

from stoker._inspect.objects import attributes
from stoker._protocol.messages import WorkerSpec
from stoker._protocol.worker_status import WorkerStatus
from stoker._speedups.runtime import hooks
from stoker._util import events
from stoker._util.patching import Patch, wrapper_of

_REMEMBERED = 1024  # Threads may be many samples ahead of the one that fails.
_NAMED = 3
# Quick batches would notice the cost of hooks that see nothing.
QUICK_BATCH, _IDLE_BATCHES, _IDLE_RETRY = 0.002, 8, 64
_QUICK_FILE = 120e-6  # So would samples that open a file this often. They get `recover` instead.
_SYSTEM = ("/proc/", "/sys/")
# By library: the class and the function that open a file, where the cache needs no hook on those.
_waiting = {"av": ("", "open"), "h5py._hl.files": ("File", "__init__")}


class _Listener(threading.local):
    """Whose batch a thread is loading, and its number in the worker's status."""

    reads: "Reads | None" = None  # In a worker, the class's value serves the samples' own threads.
    thread = 0


listener = _Listener()


class Reads:
    """The files that a loader has lately opened in this process."""

    def __init__(self, status: WorkerStatus, spec: WorkerSpec, in_worker: bool) -> None:
        self.progress: Sized = ()  # Grows with each sample, in a loop that sets no status.
        self.sideways: str | None = None  # The warning for a photograph that needs turning,
        self.has_read_tags = False  # unless the dataset looks at EXIF tags.
        self._status, self._in_worker, self._is_stream = status, in_worker, spec.is_stream
        self._is_on = spec.speedups or spec.cache is not None
        self._opened: deque[tuple[int, int, str]] = deque(maxlen=_REMEMBERED)
        self._last = ""
        self._opens = self._all_opens = 0
        self._note_file = status.note_file if in_worker else None
        self._rest = _IDLE_BATCHES  # Batches until the hooks count as idle.
        self._began, self._is_held, self._is_dense = 0.0, False, False
        self._outer: Reads | None = None

    def begin(self) -> bool:
        """Begin a batch, and say whether it has the hooks."""
        self._rest -= 1
        self._began = perf_counter()
        if not self._is_on or (self._rest < 0 and self._rest % _IDLE_RETRY):
            return False
        self._outer, self._is_held, listener.reads = listener.reads, True, self
        if self._in_worker:
            _Listener.reads = self
        _declare_openers()
        hooks.READERS.hold(self)
        return True

    def end(self) -> None:
        seconds = perf_counter() - self._began
        if self._is_held:
            hooks.READERS.release(self)
            listener.reads, self._outer, self._is_held = self._outer, None, False
            opens, self._opens = self._opens, 0
            self._all_opens += opens
            is_dense = self._all_opens > _REMEMBERED and seconds < opens * _QUICK_FILE
            self._is_dense = is_dense and not self._is_stream
            # A stream that missed an opening would name the file before it.
            if opens or (self._is_stream and self._last):
                self._rest = 0 if self._is_dense else _IDLE_BATCHES
        if self._opened and not self._in_worker:
            self._opened.clear()  # Each of the trainer's tasks has the same id.
        if self._rest < 1 and seconds > QUICK_BATCH and not self._is_dense:
            self._rest = 1
        self.progress = ()

    def recover(self, error: Exception, mark: int) -> None:
        """Where the hooks are out, note the innermost path that an error's frames have at hand."""
        frames = [] if self._is_held else [one for one, _ in walk_tb(error.__traceback__)]
        # A module's own file is not what the sample read.
        calls = [one for one in frames[::-1] if one.f_code.co_flags & inspect.CO_OPTIMIZED]
        for value in (value for frame in calls for value in list(frame.f_locals.values())):
            if os.path.isfile(path := _path_text(attributes(value).get("filename", value))):
                return self._opened.append((mark, len(self.progress), path))

    def on_thread(self, thread: int) -> None:
        """Call from one of the loader's own threads, ahead of a sample."""
        listener.reads, listener.thread = self, thread

    def of(self, task: int, row: int) -> str:
        """Such as ", after opening a.jpg" for a row of a task, or "" if it has opened nothing."""
        return self._named(WorkerStatus.mark(task, row))

    def current(self) -> str:
        """The same for the sample that the batch's own thread is loading."""
        return self._named(self._status.current_mark(0))

    def latest(self) -> str:
        """For a stream, whose item may come from a file that an earlier one opened."""
        return files_text([self._last] if self._last else [])

    def _named(self, mark: int) -> str:
        place = mark, len(self.progress)
        paths = [path for *noted, path in list(self._opened) if tuple(noted) == place]
        return files_text(list(dict.fromkeys(paths))[-_NAMED:])


def files_text(paths: list[str]) -> str:
    return f", after opening {' and '.join(paths)}" if paths else ""


def _path_text(value: Any) -> str:
    """Or "". No other object is asked, since a proxy may raise and a cloud's path downloads."""
    if issubclass(kind := type(value), str):
        return str.__str__(value)
    if issubclass(kind, PurePath):
        return str(value)
    return os.fsdecode(value) if kind is os.DirEntry else ""


def _on_read(arguments: tuple[Any, ...]) -> None:
    """A method's source comes after its object. Small files notice each call that is made here."""
    if (reads := listener.reads) is not None:
        for path in arguments[:2]:
            if type(path) is not str and not (path := _path_text(path)):
                continue
            # Neither a mode such as "rb" nor a format such as ".jpg" is a file.
            if ("/" in path or path.rfind(".") > 0) and not path.startswith(_SYSTEM):
                note, thread = reads._note_file, listener.thread
                mark = note(path, thread) if note else reads._status.current_mark(thread)
                reads._opens += 1
                reads._last = path
                reads._opened.append((mark, len(reads.progress), path))
            return


def _opening(original: Any, /, *arguments: Any, **options: Any) -> Any:
    _on_read((*arguments, *options.values()))
    return original(*arguments, **options)


def observe(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Wrap a function along with the readers. A mock of it, or of its owner, is left alone."""

    def make(found: Any) -> Any:
        return wrapper_of(found, around) if inspect.isroutine(found) else found

    if issubclass(type(owner), type | ModuleType) and name in vars(owner):
        hooks.READERS.add(Patch(owner, name, make))


def _declare_openers() -> None:
    for library in [one for one in _waiting if one in sys.modules]:
        owner, name = _waiting.pop(library, ("", ""))  # Another thread may have taken it.
        holder = getattr(sys.modules[library], owner, None) if owner else sys.modules[library]
        observe(holder, name, _opening)


events.read_observers.append(_on_read)
# pickle finds a stored `open` by its module, which before Python 3.12 is the patched `io`.
hooks.READERS.add(Patch(_io.open, "__module__", lambda _: "_io"))
