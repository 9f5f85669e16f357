"""Noticing that a node cannot see files which the trainer can."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from stoker._protocol.messages import Done, Reply
from stoker._util.errors import StokerError
from stoker._util.protocols import LiesInFolder, offers
from stoker._worker.failures import failure_of

_ADVICE = (
    "Put the data where every node finds it under the same path, or write it to object storage "
    "with stoker.pack and read it with stoker.Packed(url)."
)
_PATH = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|(?<![\w'"])(/[^\s'",:;]+)""")
# Code travels by value, so a traceback names files that the node need not have.
_FRAME = re.compile(r"^[ |]*  File .*(?:\n[ |]*    .*)*|\([^()\n]*, line \d+\)$", re.MULTILINE)
_MOST_PATHS = 8


class Place(NamedTuple):
    """A folder that a dataset names."""

    owner: str
    path: str
    needed: bool  # Else the dataset only names it, and may be done with it.


def places_of(dataset: Any) -> Iterator[Place]:
    kind = type(dataset).__name__
    if offers(dataset, LiesInFolder) and (pack := dataset._stoker_pack_folder()):
        yield Place("a pack", pack, needed=True)
        return
    for name, value in list(getattr(dataset, "__dict__", {}).items()):
        path = os.fspath(value) if isinstance(value, os.PathLike) else value
        plain_word = isinstance(value, str) and os.sep not in value
        if isinstance(path, str) and not plain_word and os.path.isdir(path):
            yield Place(f"{kind}.{name}", path, needed=False)


def check(places: Iterable[Place], node: str) -> tuple[str | None, str | None]:
    """On a node: the reason not to start, or else the reason to warn, if there is one."""
    doubt = None
    for owner, path, needed in places:
        if not os.path.isdir(path):
            text = f"Ray {node} cannot see {path} ({owner})."
            if needed:
                return f"{text} {_ADVICE}", None
            doubt = doubt or f"{text} If samples come from there, they will be missing. {_ADVICE}"
    return None, doubt


def missing_here(reply: Reply) -> list[str]:
    """On a node: the paths in a batch's errors that do not exist."""
    if not isinstance(reply, Done) or not (reply.failure or reply.skips):
        return []
    texts = [skip.reason for skip in reply.skips] + ([reply.failure.text] if reply.failure else [])
    named = (
        path
        for text in texts
        for groups in _PATH.findall(_FRAME.sub("", text))
        if os.sep in (path := "".join(groups)) or "No such file" in text
    )
    return [path for path in dict.fromkeys(named) if not os.path.exists(path)][:_MOST_PATHS]


def judge(done: Done, missing: list[str], asked_at: float, node: str) -> Done:
    """In the trainer: such a batch fails even under `on_error="skip"`, as its samples are fine."""
    for path in missing:
        try:
            if os.stat(path).st_ctime > asked_at:
                continue  # It may have appeared since the node looked.
        except (OSError, ValueError):
            continue
        story = done.failure.text if done.failure else done.skips[0].reason
        text = f"Ray {node} cannot see {path}, which the trainer can. {_ADVICE}\n{story}"
        return Done(done.task, None, failure=failure_of(StokerError, text), cursor=done.cursor)
    return done
