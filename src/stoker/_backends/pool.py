"""What the engine needs from whatever runs its workers."""

from typing import Protocol

from stoker._protocol.messages import Command, Reply
from stoker._transport.slots import Slot, SlotPool


class UnsendableKeys(Exception):
    """A task's indices cannot be pickled."""


class Pool(Protocol):
    """Owns `size` processes, each running a `WorkerLoop` over the same specs."""

    size: int
    slots: SlotPool | None  # None if workers share no memory with the trainer.

    def send(self, process: int, command: Command, slot: Slot | None = None) -> None:
        """Queue a command. May raise `UnsendableKeys`."""

    def offer(self, process: int, task: int) -> bool:
        """Ahead of sending a task, make it one that can be withdrawn; false if it cannot be."""
        return False

    def withdraw(self, process: int, task: int, after_row: int | None = None) -> bool:
        """Take an offered task back, unless the process has started on it.

        With `after_row`, take back a part's later rows, if the process is still loading that one.
        """
        return False

    def flush(self) -> None:
        """Send what is queued, without ever waiting for a worker."""

    def wait(self, timeout: float) -> None:
        """Until there may be something to poll. It changes nothing, so it can be interrupted."""

    def poll(self) -> list[tuple[int, Reply, Slot | None]]:
        """The replies that have come, in order, each with its process and any slot made for it.

        A process that is lost gives `Died` once, after all that it sent.
        """

    def restart(self, process: int) -> None:
        """End a process and drop its commands. The next command goes to a new one."""

    def activity(self, process: int) -> list[tuple[int, int]]:
        """The (task, row) pairs that a process is busy with; see `WorkerStatus`."""

    def stack(self, process: int) -> str:
        """Where a process stands, or "" if that cannot be learned."""

    def label(self, process: int) -> str:
        """Such as "pid 12"."""

    def is_stuck_from_fork(self, process: int) -> bool:
        """Whether a forked process waits on a lock that nothing can release."""
        return False

    def avoid_forking(self, process: int) -> str | None:
        """Start processes in a cleaner way than this one, and say how if that is news."""
        return None

    def close(self, grace: float, reusable: bool) -> None:
        """End every process, giving each `grace` seconds. `reusable`: all of them are idle."""
