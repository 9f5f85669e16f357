"""`threads=`: calls that wait on I/O run side by side, and their results come back in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

# A name, and a function that is given its thread's number.
Call = tuple[Hashable, Callable[[int], Any]]


class ReadAhead:
    """A pool of threads that runs planned calls a little ahead of their use."""

    def __init__(self, threads: int, more: Callable[[], Iterable[Call]] = tuple) -> None:
        """`more` gives the calls that will be wanted after those planned so far."""
        self._local = local = threading.local()
        numbers, grad = itertools.count(1), torch.is_grad_enabled()

        def set_up() -> None:
            local.number = next(numbers)
            torch.set_grad_enabled(grad)

        self._executor = ThreadPoolExecutor(threads, "stoker", set_up)
        self._window = 2 * threads  # Bounds the samples held, yet rides out one slow call.
        self._more = more
        self._planned: deque[Call] = deque()
        self._running: dict[Hashable, Future[Any]] = {}

    def plan(self, calls: Iterable[Call]) -> None:
        self._planned.extend(calls)

    def result(self, name: Hashable) -> Any:
        """The result of the oldest call that is not yet collected or dropped."""
        while len(self._running) < self._window:
            if not self._planned:
                self.plan(self._more())
                if not self._planned:
                    break
            upcoming, call = self._planned.popleft()
            self._running[upcoming] = self._executor.submit(_run, call, self._local)
        return self._running.pop(name).result()

    def drop(self, unwanted: Callable[[Any], bool]) -> None:
        while self._planned and unwanted(self._planned[0][0]):
            self._planned.popleft()
        for name in [name for name in self._running if unwanted(name)]:
            self._running.pop(name).cancel()

    def close(self, wait: bool) -> None:
        self._executor.shutdown(wait=wait, cancel_futures=True)


def _run(call: Callable[[int], Any], local: threading.local) -> Any:
    return call(local.number)
