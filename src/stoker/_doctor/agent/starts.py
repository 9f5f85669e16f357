"""Follows a stock worker from `Process.start` to its first batch, under any start method.

A ticket on the process object tells the worker whose it is. Where that object is pickled, the
ticket comes after the imports and before the dataset, and so tells the time of the two apart.
"""

import contextlib
import importlib
import io
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from stoker._doctor import trace
from stoker._doctor.agent import IMPORTED_AT, places, state
from stoker._doctor.agent.lines import assignment, general
from stoker._doctor.agent.loaders import WatchedLoader
from stoker._doctor.agent.state import State, careful
from stoker._inspect.footprint import Footprint
from stoker._inspect.unpicklable import find_unpicklable, refuses
from stoker._inspect.walk import ANY, walk
from stoker._util.errors import UnpicklableError, WorkerStartError

_SLOW_START = 0.2
_MARK = "_stoker_ticket"


class _Ticket(dict[str, Any]):
    """A note for a new worker, which records when it was unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (dict(self),)


def _arrive(fields: dict[str, Any]) -> dict[str, Any]:
    if fields["module"] != "__main__":
        with contextlib.suppress(Exception):  # Unpickling would import it next, and then say why.
            importlib.import_module(fields["module"])
    return fields | {"imported": time.monotonic()}


def make_ticket(agent: State, watched: WatchedLoader) -> dict[str, Any]:
    return {
        "loader": watched.number,
        "rank": agent.loop.rank,
        "parent": os.getpid(),
        "workers": watched.workers,
        "seeds_globals": watched.stock and watched.loader().worker_init_fn is not None,
        "began": watched.began,
        "waited": watched.waited,
        "asked": time.monotonic(),
    }


def start_worker(
    agent: State,
    watched: WatchedLoader,
    start: Callable[[Any], Any],
    process: Any,
    activator: object,
) -> None:
    """Stand in for `process.start()`. Unpickling `activator` starts the agent in the worker."""
    loader, members = watched.loader(), vars(process)
    module = type(places.leaf_dataset(loader.dataset)).__module__
    # It is pickled before the other attributes. Unpickling the target is what imports torch.
    mark = activator, members.get("_target"), _Ticket(make_ticket(agent, watched), module=module)
    process.__dict__ = {_MARK: mark, **members}
    try:
        start(process)
    finally:
        delattr(process, _MARK)


def pickle_worker(agent: State, watched: WatchedLoader, dump: Any, *arguments: Any) -> None:
    """Stand in for the pickling of a worker's process object."""
    started = time.monotonic()
    try:
        dump(*arguments)
    except Exception as error:
        _explain_unpicklable(agent, watched, error)
        raise
    watched.pickled = True
    watched.totals["pickling"] += time.monotonic() - started
    if isinstance(arguments[1], io.BytesIO) and not isinstance(arguments[0], dict):
        watched.totals["pickled_bytes"] += arguments[1].tell()
        watched.totals["pickled"] += 1


@careful
def weigh_dataset(agent: State, watched: WatchedLoader) -> None:
    """After a slow start, name the dataset's heaviest attributes, once."""
    loader = watched.loader()
    if watched.weighed or loader is None or time.monotonic() - watched.began < _SLOW_START:
        return
    watched.weighed = True
    sizes: Counter[str] = Counter()
    for path, size in Footprint({"dataset": loader.dataset}).bytes.items():
        steps = general(path)
        wrappers = (".dataset", ".datasets", ANY)
        depth = next((at for at, step in enumerate(steps) if at and step not in wrappers), 0)
        if path[0] == "dataset":
            sizes["".join(steps[: depth + 1])] += int(size)
    agent.send("heaviest", loader=watched.number, attributes=sizes.most_common(3))


@careful
def enter_worker(agent: State, process: Any) -> None:
    """Run in every new multiprocessing child, before its target."""
    if _MARK not in vars(process):
        return
    agent.ticket = ticket = dict(vars(process)[_MARK][-1])
    now, asked = time.monotonic(), ticket["asked"]
    phases = {"process": now - asked}
    if imported := ticket.get("imported"):
        alive = agent.forked_at or IMPORTED_AT
        alive = max(asked, min(alive, _born() or alive))
        phases = {"process": alive - asked, "imports": imported - alive, "sending": now - imported}
    announce_worker(agent, phases)


def announce_worker(agent: State, phases: dict[str, float]) -> None:
    assert agent.ticket
    agent.board.describe("its start-up (worker_init_fn)")
    agent.board.numbers[trace.WORK_SINCE] = time.monotonic()
    known = {name: agent.ticket[name] for name in ("loader", "rank", "parent")}
    agent.send("worker", phases=phases, **known)


def _born() -> float | None:
    """When this process began to run Python, if no hook was there to see it."""
    if trace.FOLDER_VARIABLE in os.environ or sys.platform != "linux":
        return None
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age


@careful
def report_crash(error: BaseException, traceback: Any) -> None:
    """Report an uncaught error. One in multiprocessing's start-up kept a worker from running."""
    agent, starting, place = state.current, False, None
    while traceback:
        frame = traceback.tb_frame
        starting |= frame.f_globals.get("__name__") == "multiprocessing.spawn"
        if places.is_own(frame.f_code.co_filename) and frame.f_code.co_filename != "<string>":
            place = frame.f_code.co_filename, traceback.tb_lineno
        traceback = traceback.tb_next
    if agent and agent.ticket is None and isinstance(error, Exception):
        text = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        agent.send("crash", text=text, place=place, starting=starting, parent=os.getppid())


@careful
def _explain_unpicklable(agent: State, watched: WatchedLoader, error: Exception) -> None:
    def dump(value: Any) -> object:  # If a class has no importable name, its instance is named.
        return isinstance(value, type) or ForkingPickler.dumps(value)

    roots = _roots(watched)
    found = (find_unpicklable(*root, dump)[0] for root in roots.items() if refuses(dump, root[1]))
    _send_refusal(agent, watched, next(found, ""), trace.error_text(error))


def explain_refusal(agent: State, watched: WatchedLoader, error: BaseException) -> None:
    """Report the part that stoker's loader could not send to a worker, if that is the error."""
    if isinstance(error, UnpicklableError | WorkerStartError):
        named = (error.path or "") if isinstance(error, UnpicklableError) else "dataset"
        _send_refusal(agent, watched, named, str(error)[:300])


def _roots(watched: WatchedLoader) -> dict[str, Any]:
    names = "dataset", "collate_fn", "worker_init_fn"
    return {name: getattr(watched.loader(), name, None) for name in names}


@careful
def _send_refusal(agent: State, watched: WatchedLoader, named: str, text: str) -> None:
    """Report the object at the path `named`, with the user's line that defines or assigns it."""
    roots, path, place = _roots(watched), None, None
    nodes = walk(roots, budget=20_000, share=256)
    if holders := [one for one in nodes if one.path[0] in roots and named.startswith(one.name)]:
        node = max(holders, key=lambda one: len(one.name))
        defined = places.definition(node.value, "__init__", "__getitem__")
        path, place = node.name, defined or assignment([one.value for one in holders], node.path)
    agent.send("unpicklable", loader=watched.number, text=text, path=path, place=place)
