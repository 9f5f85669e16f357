"""The hooks through which a tool, such as the doctor, watches stoker's loaders.

A tool subclasses `Observer` and adds an instance to `observers`. Each hook is called in the process
and thread where its event happens. With no observer, a hook costs the test of an empty list.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any


class Observer:
    """A listener to loaders, which by default does nothing.

    `name` is the loader's `id()` in the training process, and the same number in its workers.
    """

    def around_iter(self, begin: Callable[[Any], Any], loader: Any) -> Any:
        """Return `begin(loader)`, the iterator of a new epoch. A `Zip` calls it for each loader."""
        return begin(loader)

    def around_next(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        """Return `fetch(iterator)`, the next batch."""
        return fetch(iterator)

    def on_gather(self, loader: Any) -> None:
        """`loader.gather` was called."""

    def on_dataset_pickled(self, seconds: float, nbytes: int) -> None:
        """The dataset was pickled, for workers that are not forked."""

    def on_sampler(self, seconds: float) -> None:
        """The sampler has given a batch's indices, or begun its epoch."""

    def on_worker_begin(
        self, name: int, worker: int, roots: Mapping[str, Any], threads: int, batch_size: int
    ) -> None:
        """`worker_init_fn` is about to run. `roots` holds the dataset and the collate function."""

    def on_worker_ready(self, name: int) -> None:
        """The worker has begun an epoch."""

    def on_task_begin(self, name: int, keys: Any) -> None:
        """The calling function is about to load a batch. A stream's `keys` are None.

        This hook and those below are called in the training process if there are no workers.
        """

    def on_task_keys(self, task: int, keys: Any, first_row: int) -> None:
        """The task's rows, from `first_row` on, stand for `keys`. Threads may load it early."""

    def on_row_begin(self, task: int, row: int, thread: int) -> None:
        """A thread turned to a row, or to one of the stages that `worker_status` numbers."""

    def on_thread_idle(self, thread: int) -> None:
        """A thread has finished its row. Thread 0 is the one that runs the task."""

    def track_keys(self, keys: Iterable[Any]) -> Iterable[Any]:
        """Return `keys` for the loop that loads without `on_row_begin`, one as each is needed."""
        return keys

    def on_stream_item(self, item: Any) -> None:
        """A worker's stream has yielded an item."""

    def on_stream_end(self) -> None:
        """A worker's stream has no more items."""

    def on_task_fetched(self) -> None:
        """The samples are loaded. Collating and sending come next."""

    def on_task_end(self) -> None:
        """The batch was sent, or has failed."""


observers: list[Observer] = []
# Those of them that want `on_row_begin` and `on_thread_idle` now, which every sample pays for.
row_observers: list[Observer] = []
# Each is given the arguments of every call that a library's module has declared as a reader.
read_observers: list[Callable[[tuple[Any, ...]], None]] = []


def on_read(arguments: tuple[Any, ...]) -> None:
    for observer in read_observers:
        observer(arguments)


def around_iter(begin: Callable[[Any], Any], loader: Any) -> Any:
    """Call `begin(loader)` through every observer."""
    for observer in observers:
        begin = functools.partial(observer.around_iter, begin)
    return begin(loader)


def around_next(fetch: Callable[[Any], Any], iterator: Any) -> Any:
    """Call `fetch(iterator)` through every observer."""
    for observer in observers:
        fetch = functools.partial(observer.around_next, fetch)
    return fetch(iterator)
