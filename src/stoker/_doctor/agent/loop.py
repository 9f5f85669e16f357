"""Times the training loop: how long it waits in `iter()` and `next()`, and how long it works."""

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from stoker._doctor.agent import loaders, places
from stoker._doctor.agent.loaders import Watched
from stoker._doctor.agent.starts import weigh_dataset
from stoker._doctor.agent.state import FLUSH_SECONDS, Spans, State, careful
from stoker._doctor.agent.steps import Rounds, batch_bytes
from stoker._doctor.trace import WAIT_IS_START, WAIT_LOADER, WAIT_SINCE
from stoker._probes.memory import anonymous_bytes
from stoker._probes.walk import attributes

_WEIGH_EVERY = 256


class Pass:
    """One iterator's way through its loader."""

    def __init__(self, watched: Watched) -> None:
        self.watched = watched
        self.starting = True


class Loop:
    def __init__(self, state: State) -> None:
        self.state = state
        self.rank = loaders.rank_and_world()[0]
        self.known: dict[int, Watched] = {}
        self.passes: dict[int, Pass] = {}
        self.last: Watched | None = None
        self._numbers = state.board.numbers
        self._totals: Counter[str] = Counter()
        self._spans = Spans()
        self._rounds = Rounds()
        self._returned = 0.0
        self._next_flush = 0.0
        self._main_thread = threading.main_thread().ident
        state.flushers.append(self.flush)

    def begin(self, original: Callable[[Any], Any], loader: Any) -> Any:
        """Stand in for `iter(loader)`."""
        watched = self._prepare(loader)
        if watched is None:
            return original(loader)
        iterator = self._timed(original, loader, watched, "start")
        if type(iterator).__weakrefoffset__:
            if id(iterator) not in self.passes:
                weakref.finalize(iterator, self.passes.pop, id(iterator), None)
            self.passes[id(iterator)] = Pass(watched)
        return iterator

    def advance(self, original: Callable[[Any], Any], iterator: Any, current: Pass) -> Any:
        """Stand in for `next(iterator)`."""
        watched, starting = current.watched, current.starting
        if len(self.known) > 1 and self.state.calling.loader is None:
            self._rounds.ask(watched.number, time.monotonic() - self._returned)
        current.starting = False
        batch = self._timed(original, iterator, watched, "start" if starting else "wait")
        watched.batches += 1
        watched.totals["batches"] += 1
        self._inspect(watched, batch)
        if starting and watched.workers:
            weigh_dataset(self.state, watched)
        if starting or self._returned > self._next_flush:
            self.flush()
        return batch

    def _timed(self, original: Callable[[Any], Any], target: Any, one: Watched, kind: str) -> Any:
        calling, numbers = self.state.calling, self._numbers
        outer, calling.loader = calling.loader, one
        start, cpu = time.monotonic(), time.thread_time()
        numbers[WAIT_LOADER], numbers[WAIT_IS_START] = one.number, kind == "start"
        numbers[WAIT_SINCE] = start
        failure: BaseException | None = None
        try:
            return original(target)
        except BaseException as error:
            failure = error
            kind = "close" if isinstance(error, StopIteration) else kind
            raise
        finally:
            end = time.monotonic()
            calling.loader = outer
            one.totals[kind] += end - start
            if kind == "wait":
                one.totals["receive_cpu"] += time.thread_time() - cpu
            if outer is None:
                self._account(one, start, end)
            else:
                outer.totals["nested"] += end - start
            if failure is not None:
                self._ended(one, failure, end - start)
                del failure  # Or the frame, the traceback and the iterator form a cycle.
            numbers[WAIT_SINCE] = 0

    def _account(self, watched: Watched, start: float, end: float) -> None:
        # Two threads can wait at once, and that time must count once.
        start = max(start, self._returned)
        if self._returned:
            self._totals["busy"] += start - self._returned
        self._totals["wait"] += end - start
        if threading.get_ident() != self._main_thread:
            self._totals["background"] += end - start
        self._spans.add(start, end)
        self._returned, self.last = end, watched

    @careful
    def _prepare(self, loader: Any) -> Watched | None:
        watched = loaders.identify(loader, self.known)
        watched.workers = loader.num_workers
        watched.stock = not loaders.is_stoker(loader)
        watched.totals["epochs"] += 1
        if watched.loop_place is None:
            watched.loop_place = places.caller()
        self.rank = loaders.rank_and_world()[0]
        loaders.describe(self.state, watched, loader)
        fields = attributes(loader)
        if text := watched.set_epoch.begin_epoch(fields["batch_sampler"] or fields["sampler"]):
            self.state.send("same_order", loader=watched.number, text=text, place=places.caller())
        watched.began = time.monotonic()
        return watched

    @careful
    def _inspect(self, watched: Watched, batch: Any) -> None:
        if watched.batches % _WEIGH_EVERY == 1:
            watched.totals["bytes"] += batch_bytes(batch)
            watched.totals["weighed"] += 1
        if len(self.known) > 2:
            self._rounds.hold(batch)
        if text := watched.kept.add(batch):
            self.state.send("kept_batches", loader=watched.number, text=text, place=places.caller())

    @careful
    def _ended(self, watched: Watched, error: BaseException, waited: float) -> None:
        if isinstance(error, StopIteration):
            watched.totals["completed"] += 1
            watched.set_epoch.end_epoch()
            watched.began = 0.0
        else:
            self.state.dump_stacks()
            lines = str(error).strip().splitlines() or [""]
            text = f"{type(error).__name__}: {lines[0][:300]}".removesuffix(": ")
            if lines[0].startswith("Caught "):  # A worker's error, whose last line is the cause.
                text = lines[-1][:300]
            interrupted = not isinstance(error, Exception)
            self.state.send(
                "raised", loader=watched.number, text=text, waited=waited, interrupted=interrupted
            )
        self.state.flush()

    @careful
    def flush(self) -> None:
        self._next_flush = time.monotonic() + FLUSH_SECONDS
        totals, self._totals = self._totals, Counter()
        each = {}
        for number, watched in list(self.known.items()):
            if watched.totals:
                each[number], watched.totals = watched.totals, Counter()
        if totals or each:
            self.state.send(
                "loop",
                rank=self.rank,
                totals=totals,
                loaders=each,
                spans=self._spans.take(),
                rounds=self._rounds.take(),
                memory=anonymous_bytes(),
            )

    def close(self) -> None:
        for watched in self.known.values():
            if watched.optimizer_hook:
                watched.optimizer_hook.remove()
