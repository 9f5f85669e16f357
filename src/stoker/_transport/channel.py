"""Framed messages and descriptors over a socket, with no feeder thread."""

import array
import contextlib
import os
import socket
import struct
import weakref
from collections import deque
from collections.abc import Sequence

from stoker._util.errors import StokerError

_LENGTH = struct.Struct("<Q")
_DESCRIPTORS_AT_ONCE = 200  # The kernel takes 253.
_CARRIES_DESCRIPTORS = hasattr(socket, "SCM_RIGHTS")
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_RECEIVE_FLAGS = getattr(socket, "MSG_CMSG_CLOEXEC", 0)

OUT_OF_DESCRIPTORS = (
    "Too many open files: the loader cannot talk to its workers. Raise the limit with "
    "`ulimit -n`, or use fewer workers; torch's `set_sharing_strategy` does not affect stoker."
)

_unheritable: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def keep_from_children(end: socket.socket) -> socket.socket:
    """Close `end` in every forked child: a stray copy would hide this process's death."""
    _unheritable.add(end)
    return end


def _close_inherited() -> None:
    for end in list(_unheritable):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


class Channel:
    """One end of a socket. If it is non-blocking, what does not fit waits for the next flush."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self._outbox: deque[tuple[bytes | bytearray | memoryview, Sequence[int]]] = deque()
        self._scratch = memoryview(bytearray(1 << 17))
        self._partial = bytearray()
        self._descriptors: deque[int] = deque()

    def post(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """Queue a message. The descriptors must stay open until it is flushed."""
        while len(descriptors) > _DESCRIPTORS_AT_ONCE:
            self._outbox.append((_LENGTH.pack(0), descriptors[:_DESCRIPTORS_AT_ONCE]))
            descriptors = descriptors[_DESCRIPTORS_AT_ONCE:]
        frame = _LENGTH.pack(len(message)) + message
        last = self._outbox[-1][0] if self._outbox else None
        if isinstance(last, bytearray) and not descriptors:
            last += frame  # One system call serves them all.
        else:
            self._outbox.append((bytearray(frame) if len(frame) < 4096 else frame, descriptors))

    def flush(self) -> bool:
        """Send what the socket takes, and say whether that was everything."""
        while self._outbox:
            data, descriptors = self._outbox[0]
            try:
                if descriptors:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
                    sent = self.socket.sendmsg([data], [rights], _SEND_FLAGS)
                else:
                    sent = self.socket.send(data, _SEND_FLAGS)
            except BlockingIOError:
                return False
            except ConnectionError:  # The reading side reports the death.
                self._outbox.clear()
                break
            if sent == len(data):
                self._outbox.popleft()
            else:
                self._outbox[0] = (memoryview(data)[sent:], ())
        return True

    def receive(self) -> list[bytes]:
        """Read once and return the messages that are now whole. EOFError ends the channel."""
        try:
            count = self._read()
        except BlockingIOError:
            return []
        except ConnectionError:
            count = 0
        if not count:
            raise EOFError
        pending = self._partial
        pending += self._scratch[:count]
        messages, start = [], 0
        with memoryview(pending) as view:
            while len(view) - start >= _LENGTH.size:
                body = start + _LENGTH.size
                end = body + _LENGTH.unpack_from(view, start)[0]
                if end > len(view):
                    break
                if end > body:
                    messages.append(bytes(view[body:end]))
                start = end
        del pending[:start]
        return messages

    def _read(self) -> int:
        if not _CARRIES_DESCRIPTORS:
            return self.socket.recv_into(self._scratch)
        count, extras, flags, _ = self.socket.recvmsg_into([self._scratch], 1024, _RECEIVE_FLAGS)
        for _, _, data in extras:
            self._descriptors.extend(array.array("i", data))
        if flags & socket.MSG_CTRUNC:
            raise StokerError(OUT_OF_DESCRIPTORS)
        return count

    def descriptor(self) -> int:
        """The oldest descriptor that came with a message. The caller now owns it."""
        return self._descriptors.popleft()

    def close(self) -> None:
        self._outbox.clear()
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
