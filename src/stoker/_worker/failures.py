"""Carry an exception from a worker to the loop, saying which sample it came from."""

import contextlib
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from stoker._inspect.unpicklable import item_path
from stoker._protocol.messages import Failure
from stoker._transport.serialization import deserialize, serialize

_HOOKS = re.compile(r"stoker[/\\](_speedups|_util|_worker[/\\]sideways)")


class SampleError(Exception):
    """Wraps the user's exception, which may be StopIteration, on its way out of generators."""

    def __init__(self, error: Exception, note: str) -> None:
        super().__init__(note)
        self.error, self.note = error, note


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):  # A frozen dataclass takes none.
        error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined]


def summary(error: BaseException) -> str:
    """The type, the message and the line that raised it."""
    text = traceback.format_exception_only(type(error), error)[0].strip()[:300]
    frames = traceback.extract_tb(error.__traceback__)
    while len(frames) > 1 and _HOOKS.search(frames[-1].filename):
        frames.pop()
    return f"{text} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else text


def capture(error: BaseException, place: str, note: str) -> Failure:
    kind = type(error)
    if kind.__name__ == "BdbQuit":
        note += " A debugger cannot read the terminal in a worker: use num_workers=0 to debug."
    original = "".join(traceback.format_exception(kind, error, error.__traceback__))
    text = f"Caught {kind.__name__} {place}.\n{note}\nOriginal {original}"
    try:
        return Failure(serialize(kind)[0], text)
    except Exception:
        return Failure(None, text)


def failure_of(kind: type[Exception], text: str) -> Failure:
    return Failure(serialize(kind)[0], text)


class _Verbatim(str):
    """KeyError prints its argument's repr, which would put a traceback on one line."""

    def __repr__(self) -> str:
        return str(self)


def rebuild(failure: Failure) -> BaseException:
    """A new exception of the original type, with the whole story as its message."""
    kind: Any
    error: Any
    try:
        kind = deserialize(failure.kind) if failure.kind is not None else RuntimeError
    except Exception:
        kind = RuntimeError
    text = _Verbatim(failure.text) if issubclass(kind, KeyError) else failure.text
    with contextlib.suppress(Exception):
        error = kind(message=text) if getattr(kind, "message", None) else kind(text)
        if failure.text not in str(error):
            add_note(error, failure.text)
        return error
    try:
        # It needs more than a message. Stock raises RuntimeError then; this is both.
        namespace = {"__str__": BaseException.__str__, "__module__": kind.__module__}
        error = RuntimeError.__new__(type(kind.__name__, (kind, RuntimeError), namespace))
        error.args = (failure.text,)
    except Exception:
        error = RuntimeError(failure.text)
    return error


def traits_of(value: Any, path: str = "sample", depth: int = 8) -> Iterator[tuple[str, str]]:
    """What the default collate needs to be alike in every sample: a path and a phrase each."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        try:
            yield path, f"has shape {tuple(value.shape)}"
        except RuntimeError:
            yield path, "is a nested tensor"
    elif depth and isinstance(value, Mapping):
        yield path, "is a mapping"
        for key, item in value.items():
            yield from traits_of(item, item_path(path, key), depth - 1)
    elif depth and isinstance(value, Sequence) and not isinstance(value, str | bytes):
        yield path, f"has length {len(value)}"
        for number, item in enumerate(value[:256] if isinstance(value, list | tuple) else ()):
            yield from traits_of(item, f"{path}[{number}]", depth - 1)
    else:
        yield (
            path,
            "is a number" if isinstance(value, int | float) else f"is a {type(value).__name__}",
        )


def find_odd_sample(samples: Sequence[Any], name: Callable[[int], str]) -> tuple[int, str] | None:
    """The first sample that differs from most others, and a sentence on which field does."""
    try:
        traits = [dict(traits_of(sample)) for sample in samples]
    except Exception:
        return None
    for path in traits[0] if traits else ():
        seen = [one.get(path, "is missing") for one in traits]
        usual = Counter(seen).most_common(1)[0][0]
        for number, trait in enumerate(seen):
            if trait != usual:
                return number, (
                    f"In {name(number)}, {path} {trait}; in {seen.count(usual)} of the batch's "
                    f"{len(seen)} samples it {usual}."
                )
    for path, trait in traits[0].items() if traits else ():
        if trait.startswith("is a ") and trait[5:] not in ("mapping", "number", "str", "bytes"):
            return 0, f"In {name(0)}, {path} {trait}."
    return None
