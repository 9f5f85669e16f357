"""The local pool's own messages, and how every message is put on a channel."""

import os
import pickle
import sys
from typing import Any, NamedTuple

from stoker._backends.pool import UnsendableKeys
from stoker._protocol.messages import Done, Task
from stoker._transport.segment import Handle
from stoker._transport.serialization import SerializedBatch, deserialize, serialize


class InheritedState(NamedTuple):
    """What a worker would inherit if it were started from the trainer right now."""

    environment: dict[str, str]
    folder: str | None
    path: list[str]

    @staticmethod
    def here() -> "InheritedState":
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        return InheritedState(dict(os.environ), folder, [str(entry) for entry in sys.path])

    def enter(self, before: "InheritedState") -> None:
        """Apply what differs from `before`, which leaves an imported script's settings alone."""
        for name in before.environment.keys() - self.environment.keys():
            os.environ.pop(name, None)
        os.environ.update(self.environment.items() - before.environment.items())
        if self.folder is not None and self.folder != before.folder:
            os.chdir(self.folder)
        sys.path[:0] = [entry for entry in self.path if entry not in sys.path]


class Install(NamedTuple):
    """A worker's first message of an epoch. A forked worker has its jobs already."""

    status: Handle
    status_size: int
    manifest: Any
    surroundings: InheritedState | None
    cores: set[int]


class Attach(NamedTuple):
    """An order to map a slot."""

    slot: int
    handle: Handle


class Forget(NamedTuple):
    """An order to unmap slots."""

    slots: list[int]


class Park(NamedTuple):
    """Drop the jobs and wait for the next `Install`."""


def encode(message: Any, slot: int = 0) -> bytes:
    """The frequent messages go as bare tuples, since pickling a class's name takes longer."""
    if type(message) is Task:
        message = tuple(message)
    elif type(message) is Done and message.serialized is not None:
        message = [tuple(message.serialized), message.task, *message[2:]]
    return pickle.dumps((message, slot), 5)


def encode_with_user_objects(message: Any, slot: int, main_is_shared: bool) -> bytes:
    """For keys that may be tensors, or of classes that have no importable name."""
    try:
        serialized, _ = serialize(message, main_is_shared=main_is_shared)
    except Exception as error:
        raise UnsendableKeys(error) from error
    return pickle.dumps((tuple(serialized), -slot - 1), 4)


def decode(data: bytes) -> tuple[Any, int]:
    message, slot = pickle.loads(data)
    if slot < 0:
        return deserialize(message), -slot - 1
    if type(message) is tuple:
        return tuple.__new__(Task, message), slot
    if type(message) is list:
        message[:2] = message[1], tuple.__new__(SerializedBatch, message[0])
        return tuple.__new__(Done, message), slot
    return message, slot
