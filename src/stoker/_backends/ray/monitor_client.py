"""The trainer's questions to a node's monitor, about one actor."""

import re
import time
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from stoker._backends.ray import session
from stoker._backends.ray.actor import Identity
from stoker._backends.ray.actor_registry import ActorRegistry
from stoker._protocol.messages import Died

_ANSWER_SECONDS = 10.0  # A monitor may have to start first, or its node may be gone.
_FATAL = re.compile(r"Fatal Python error: (.+)")
# The user's own code may lie in a folder that is called "ray" or "stoker" too.
_FOREIGN_FRAME = re.compile(
    r'^  File ".*(?:stoker[/\\]_|-packages[/\\]ray[/\\]).*\n?', re.MULTILINE
)
_HEADINGS = ("The actor died unexpectedly before", "\t")


class MonitorClient:
    """The trainer's side of the node monitors."""

    def __init__(self, registry: ActorRegistry, identity: Identity, name: str) -> None:
        self.identity = identity
        self._registry = registry
        self._name = name
        self._unanswered: Any = None

    def activity(self, unless: Any) -> list[tuple[int, int]] | None:
        """None if there is no answer, or once `unless` is ready."""
        return self._ask("activity", (), [unless])

    def stack(self) -> str:
        return _tidy(self._ask("stack", (self.identity.pid,), []) or "")

    def _ask(self, question: str, arguments: tuple[Any, ...], unless: list[Any]) -> Any:
        if self._unanswered is not None and not session.wait([self._unanswered], 0):
            return None
        monitor = self._registry.monitor(self.identity.node)
        answer = getattr(monitor, question).remote(self._name, *arguments)
        ready = session.wait([answer, *unless], _ANSWER_SECONDS)
        self._unanswered = None if ready else answer
        return self._read(answer) if answer in ready else None

    def _read(self, answer: Any) -> Any:
        try:
            return ray.get(answer)
        except RayError:
            self._registry.drop_monitor(self.identity.node)
            return None

    def open_inquest(self, cause: str) -> Any:
        """Begin to ask how the actor died. The result is ready when `verdict` has one."""
        self._cause, self._due = cause, time.monotonic() + _ANSWER_SECONDS
        self._inquest = self._registry.monitor(self.identity.node).post_mortem.remote(self._name)
        return self._inquest

    def verdict(self, answered: bool) -> Died | None:
        if not answered and time.monotonic() < self._due:
            return None
        activity, words = (self._read(self._inquest) if answered else None) or ([], "")
        who, place = f"(pid {self.identity.pid})", self.identity.place()
        if fatal := _FATAL.search(words):
            how = f"{who} is killed by signal: {fatal[1]}, on Ray {place}"
            return Died(how, activity, _tidy(words))
        return Died(f"{who} on Ray {place} {self._cause}", activity)


def cause_of(error: BaseException) -> str:
    """Ray's account of a failure, without its table of ids and its list of guesses."""
    if isinstance(error, RayTaskError):
        return f"has failed ({type(error.cause).__name__}: {error.cause})"
    lines = [line for line in str(error).splitlines() if line and not line.startswith(_HEADINGS)]
    text = " ".join(lines).partition(" Some common causes")[0].partition(" There are some")[0]
    return f"is killed, or cut off ({type(error).__name__}: {text[:400].rstrip('.')})"


def _tidy(stacks: str) -> str:
    threads = _FOREIGN_FRAME.sub("", stacks.partition("\nExtension modules:")[0]).split("\n\n")
    return "\n\n".join(part for part in threads if "File" in part or "Fatal" in part).strip()
