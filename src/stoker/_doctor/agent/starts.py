"""Follows a stock worker from `Process.start` to its first batch, under any start method.

A ticket on the process object tells the worker whose it is. Where that object is pickled, copies
of the ticket before and after the arguments note when each part has arrived.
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
from stoker._inspect.walk import ANY, Reached, walk
from stoker._util.errors import UnpicklableError, WorkerStartError

_SLOW_START = 0.2
_arrivals: dict[str, float] = {}


class _Ticket:
    """A note for a new worker, which records when it was unpickled."""

    def __init__(self, stage: str, fields: dict[str, Any]) -> None:
        self.stage, self.fields = stage, fields

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.stage, self.fields)


def _arrive(stage: str, fields: dict[str, Any]) -> _Ticket:
    if stage == "imported" and fields["module"] != "__main__":
        with contextlib.suppress(Exception):  # Unpickling would import it next, and then say why.
            importlib.import_module(fields["module"])
    _arrivals[stage] = time.monotonic()
    return _Ticket(stage, fields)


def make_ticket(agent: State, watched: WatchedLoader) -> dict[str, Any]:
    return {
        "loader": watched.number,
        "rank": agent.loop.rank,
        "parent": os.getpid(),
        "workers": watched.workers,
        "seeds_globals": watched.stock and watched.loader().worker_init_fn is not None,
        "objects": watched.objects,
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
    fields = make_ticket(agent, watched)
    fields["module"] = type(places.leaf_dataset(loader.dataset)).__module__
    # Attributes are pickled in this order. Unpickling the target is what imports torch.
    arranged = {"_stoker_opened": activator, "_target": members.get("_target")}
    arranged |= {"_stoker_imported": _Ticket("imported", fields), **members}
    members.clear()
    members.update(arranged, _stoker_ticket=_Ticket("received", fields))
    try:
        start(process)
    finally:
        for name in ("_stoker_opened", "_stoker_imported", "_stoker_ticket"):
            del members[name]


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
    ticket = vars(process).get("_stoker_ticket")
    if ticket is None:
        return
    agent.ticket = dict(ticket.fields)
    now = time.monotonic()
    if agent.forked_at and "received" not in _arrivals:
        phases = {"process": now - ticket.fields["asked"]}
    else:
        alive = agent.forked_at or IMPORTED_AT
        alive = max(ticket.fields["asked"], min(alive, _born() or alive))
        phases = {
            "process": alive - ticket.fields["asked"],
            "imports": _arrivals["imported"] - alive,
            "sending": _arrivals["received"] - _arrivals["imported"],
        }
    _arrivals.clear()
    announce_worker(agent, phases)


def announce_worker(agent: State, phases: dict[str, float]) -> None:
    assert agent.ticket
    agent.board.describe("its start-up (worker_init_fn)")
    agent.board.numbers[trace.WORK_LOADER] = agent.ticket["loader"]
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


class _TracingPickler(ForkingPickler):
    """The last object that a failing pickler looked at is the one that it could not pickle."""

    last: Any = None

    def write(self, data: Any) -> None:
        pass

    def __init__(self) -> None:
        super().__init__(self)

    def reducer_override(self, value: Any) -> Any:
        self.last = value
        return NotImplemented


@careful
def _explain_unpicklable(agent: State, watched: WatchedLoader, error: Exception) -> None:
    roots, path, place = _roots(watched), None, None
    tracker = _TracingPickler()
    try:
        tracker.dump(roots)
    except Exception:
        last = tracker.last
        path, place = _locate(roots, lambda node: last is node.value or last is type(node.value))
    text = trace.error_text(error)
    agent.send("unpicklable", loader=watched.number, text=text, path=path, place=place)


@careful
def explain_refusal(agent: State, watched: WatchedLoader, error: BaseException) -> None:
    """stoker's loader names what it cannot send. Add the line."""
    if isinstance(error, UnpicklableError | WorkerStartError):
        named = (error.path or "") if isinstance(error, UnpicklableError) else "dataset"
        path, place = _locate(
            _roots(watched), lambda node: named.startswith(node.name), deepest=True
        )
        agent.send(
            "unpicklable", loader=watched.number, text=str(error)[:300], path=path, place=place
        )


def _roots(watched: WatchedLoader) -> dict[str, Any]:
    names = "dataset", "collate_fn", "worker_init_fn"
    return {name: getattr(watched.loader(), name, None) for name in names}


def _locate(
    roots: dict[str, Any], is_culprit: Callable[[Reached], bool], deepest: bool = False
) -> tuple[str | None, places.Place | None]:
    nodes = list(walk(roots, budget=20_000, share=256))
    culprits = [node for node in nodes if node.path[0] in roots and is_culprit(node)]
    if not culprits:
        return None, None
    node = max(culprits, key=lambda one: len(one.name)) if deepest else culprits[0]
    defined = places.definition(node.value, "__init__", "__getitem__")
    holders = [one.value for one in nodes if one.path == node.path[: len(one.path)]]
    return node.name, defined or assignment(holders, node.path)
