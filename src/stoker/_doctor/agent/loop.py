"""Times the training loop: how long it waits in `iter()` and `next()`, and how long it works."""

import multiprocessing
import sys
import threading
import time
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from stoker._doctor.agent import loaders, places, state, stock
from stoker._doctor.agent.device import DeviceIdleTimer
from stoker._doctor.agent.lines import holder_of
from stoker._doctor.agent.loaders import WatchedLoader
from stoker._doctor.agent.release import LARGE_BATCH
from stoker._doctor.agent.starts import explain_refusal, weigh_dataset
from stoker._doctor.agent.state import QUICK, Spans, State, careful, detail_gap, flush_gap
from stoker._doctor.agent.steps import Rounds, batch_bytes, first_part, picture_pixels
from stoker._doctor.trace import UNSENT_BATCHES, WAIT_IS_START, WAIT_LOADER, WAIT_SINCE, Tally
from stoker._guards.repeats import digest
from stoker._inspect.model_parallel import splits_a_model
from stoker._system.host import auto_workers
from stoker._system.memory import anonymous_bytes
from stoker._util.errors import LoaderTimeoutError, StokerError

_BATCHES_COMPARED = 3

# Each is called with the loop, a loader's number and the loader, ahead of its first pass.
on_first_pass: "list[Callable[[Loop, int, Any], None]]" = []


class WatchedPass:
    """The state of one iterator, in one epoch of a watched loader."""

    def __init__(self, watched: WatchedLoader, loader: Any) -> None:
        self.watched = watched
        # `iter(DataLoader(...))` drops its loader. A persistent one holds the iterator in turn.
        self.loader = None if loader.persistent_workers else loader
        self.starting = True
        self.quick_until = self.quick_seconds = self.quick_end = 0.0
        self.quick_batches = 0


def timed_iter(agent: State, begin: Callable[[Any], Any], loader: Any) -> Any:
    """Return `begin(loader)`, which is `iter(loader)`, and follow that iterator from now on."""
    inside = agent.calling.loader
    # A script with no __main__ guard runs again in each worker, until multiprocessing stops it.
    importing_main = getattr(multiprocessing.current_process(), "_inheriting", False)
    if agent.ticket or importing_main or (inside and inside.loader() is loader):
        return begin(loader)
    stock.install()
    agent.loop = agent.loop or Loop(agent)
    return agent.loop.begin(begin, loader)


def timed_next(fetch: Callable[[Any], Any], iterator: Any) -> Any:
    """Return `fetch(iterator)`, which is `next(iterator)`, and account for the wait."""
    loop = state.current and state.current.loop
    current = loop.passes.get(id(iterator)) if loop else None
    if not loop or current is None:
        return fetch(iterator)
    calling, start = loop.state.calling, monotonic()
    if calling.loader is not None or start >= current.quick_until:
        inside = calling.loader is current.watched
        return fetch(iterator) if inside else loop.advance(fetch, iterator, current)
    numbers = loop.numbers
    numbers[WAIT_SINCE], calling.loader = start, current.watched
    try:
        batch = fetch(iterator)
    except BaseException as error:
        calling.loader = None
        loop.leave(current.watched, None, start, "wait", error)
        raise
    numbers[WAIT_SINCE], calling.loader = 0, None
    numbers[UNSENT_BATCHES] += 1
    current.quick_end = end = monotonic()
    current.quick_seconds += end - start
    current.quick_batches += 1
    if end - start > QUICK:
        loop.settle()
    return batch


class Loop:
    """The accounts of one training process's waits and steps."""

    def __init__(self, agent: State) -> None:
        self.state = agent
        self.rank, self.world = 0, 1
        self._device = DeviceIdleTimer()
        self.known: dict[int, WatchedLoader] = {}
        self.passes: dict[int, WatchedPass] = {}
        self.last: WatchedLoader | None = None
        self._quick: WatchedPass | None = None
        self._unseen = 0
        self.numbers = agent.board.numbers
        self._totals = Tally()
        self._spans = Spans()
        self._rounds = Rounds()
        self._began, self._returned = monotonic(), 0.0
        self._next_flush = 0.0
        self._main_thread = threading.main_thread().ident
        agent.flushers.append(self.flush)

    def begin(self, original: Callable[[Any], Any], loader: Any) -> Any:
        """Stand in for `iter(loader)`."""
        watched = self._prepare(loader)
        if watched is None:
            return original(loader)
        iterator = self._timed(original, loader, watched, "start")
        self._check_order(watched, loader)
        if type(iterator).__weakrefoffset__:
            if id(iterator) not in self.passes:
                weakref.finalize(iterator, self.passes.pop, id(iterator), None)
            self.passes[id(iterator)] = WatchedPass(watched, loader)
            watched.iterator = weakref.ref(iterator)
        return iterator

    def advance(self, original: Callable[[Any], Any], iterator: Any, current: WatchedPass) -> Any:
        """Stand in for a `next(iterator)` that is measured in detail."""
        self.settle()
        watched, starting, before = current.watched, current.starting, self._returned
        alone = self.last is watched and self.state.calling.loader is None
        if len(self.known) > 1 and self.state.calling.loader is None:
            self._rounds.ask(watched.number, monotonic() - before)
        current.starting = False
        batch = self._timed(original, iterator, watched, "start" if starting else "wait")
        count, self._unseen = self._unseen + 1, 0
        watched.batches += 1
        watched.totals["batches"] += 1
        self.numbers[UNSENT_BATCHES] += 1
        self._inspect(watched, batch, count if alone else 1)
        if starting and watched.pickled:
            weigh_dataset(self.state, watched)
        if starting or self._returned > self._next_flush:
            self.flush()
        in_main = threading.get_ident() == self._main_thread
        is_compared = self.world > 1 and watched.batches < _BATCHES_COMPARED
        if (
            alone
            and in_main
            and not is_compared
            and self._returned - before < QUICK
            and not starting
        ):
            gap = detail_gap(self._returned - self._began)
            self._quick, current.quick_until = current, self._returned + gap
        return batch

    def settle(self) -> None:
        """Account for the batches that were only timed."""
        current, self._quick = self._quick, None
        if current is None:
            return
        seconds, batches = current.quick_seconds, current.quick_batches
        current.quick_until, current.quick_seconds, current.quick_batches = 0.0, 0.0, 0
        if batches:
            current.watched.totals.add({"wait": seconds, "batches": batches})
            current.watched.batches += batches
            current.watched.waited += seconds
            self._unseen = batches
            self._totals["wait"] += seconds
            self._totals["busy"] += max(0.0, current.quick_end - self._returned - seconds)
            self._spans.add(self._returned, current.quick_end, seconds)
            self._returned = current.quick_end

    def _timed(
        self, original: Callable[[Any], Any], target: Any, one: WatchedLoader, kind: str
    ) -> Any:
        self.settle()
        calling, numbers = self.state.calling, self.numbers
        outer, calling.loader = calling.loader, one
        self.state.in_detail = one if kind == "wait" else None
        self.state.in_start = one if kind == "start" else None
        event = careful(self._device.mark)() if outer is None else None
        cpu, start = time.thread_time(), monotonic()
        numbers[WAIT_LOADER], numbers[WAIT_IS_START] = one.number, kind == "start"
        numbers[WAIT_SINCE] = start
        try:
            result = original(target)
        except BaseException as error:
            calling.loader = outer
            self.leave(one, outer, start, kind, error)
            raise
        calling.loader = outer
        if event is not None:
            careful(self._device.add)(event, monotonic() - start, self._totals)
        if kind == "wait":
            one.totals["detailed_wait"] += monotonic() - start
            one.totals["detailed_batches"] += 1
            one.totals["receive_cpu"] += time.thread_time() - cpu
        self.leave(one, outer, start, kind, None)
        return result

    def leave(
        self,
        one: WatchedLoader,
        outer: WatchedLoader | None,
        start: float,
        kind: str,
        error: BaseException | None,
    ) -> None:
        end, self.state.in_detail, self.state.in_start = monotonic(), None, None
        self.settle()
        one.totals["close" if isinstance(error, StopIteration) else kind] += end - start
        one.waited += end - start
        if kind == "start" and one.epochs == 1:
            one.totals["opening"] += end - start
        if outer is None:
            self._account(one, start, end)
        else:
            outer.totals["nested"] += end - start
        if error is not None:
            self._ended(one, error, end - start)
        self.numbers[WAIT_SINCE] = 0

    def _account(self, watched: WatchedLoader, start: float, end: float) -> None:
        # Two threads can wait at once, and that time must count once.
        start = max(start, self._returned)
        if self._returned:
            self._totals["busy"] += start - self._returned - self._freeing(start - self._returned)
        self._totals["wait"] += end - start
        if threading.get_ident() != self._main_thread:
            self._totals["background"] += end - start
        self._spans.add(start, end)
        self._returned, self.last = end, watched

    def _freeing(self, pause: float) -> float:
        """Charge the last loader for the part of a pause in which its batch was freed."""
        if not (self.last and self.last.releases.seconds):
            return 0.0
        seconds, self.last.releases.seconds = min(pause, self.last.releases.seconds), 0.0
        self.last.totals["release"] += seconds
        self._totals["wait"] += seconds
        self._spans.add(self._returned, self._returned + seconds)
        return seconds

    @careful
    def _prepare(self, loader: Any) -> WatchedLoader | None:
        from stoker._sampling.samplers import rank_and_world  # It may be what imports torch.

        watched = loaders.identify(loader, self.known)
        watched.workers = auto_workers() if loader.num_workers == "auto" else loader.num_workers
        watched.stock = True  # Until stoker's engine says otherwise.
        watched.epochs += 1
        watched.totals["epochs"] += 1
        self.rank, self.world = rank_and_world()
        loaders.describe(self.state, watched, loader)
        for call in on_first_pass if watched.epochs == 1 else ():
            call(self, watched.number, loader)
        watched.began = monotonic()
        return watched

    @careful
    def _check_order(self, watched: WatchedLoader, loader: Any) -> None:
        """Report a repeated order. The epoch must have begun: stoker may move the sampler on."""
        from stoker._sampling.samplers import is_untold, reshuffler, sharder

        if text := watched.set_epoch.begin_epoch(sharder(sampler := loaders.index_sampler(loader))):
            moves = (found := reshuffler(sampler)) is not None and is_untold(found)
            note = {"text": text, "place": places.caller(), "repairable": moves}
            self.state.send("same_order", loader=watched.number, **note)

    @careful
    def _inspect(self, watched: WatchedLoader, batch: Any, count: int) -> None:
        if watched.batches >= watched.weigh_at:
            watched.weigh_at = 2 * watched.batches + 1
            watched.batch_bytes = batch_bytes(batch)
            watched.totals.add({"bytes": watched.batch_bytes, "weighed": 1})
            watched.totals["pixels"] += picture_pixels(batch)
            watched.first_part = watched.first_part or first_part(batch)
        if self.world > 1 and watched.batches <= _BATCHES_COMPARED:
            self._note_first_batch(watched, batch)
        if watched.batch_bytes > LARGE_BATCH and watched.stock and watched.workers:
            watched.releases.follow(batch)
        if len(self.known) > 2:
            self._rounds.hold(batch)
        if text := watched.kept.add(batch, count):
            path, place = holder_of(watched.first_part and watched.first_part())
            self.state.send(
                "kept_batches",
                loader=watched.number,
                text=text,
                path=path,
                place=place,
                bytes=watched.kept.bytes,
                seconds=monotonic() - self._began,
            )

    def _note_first_batch(self, watched: WatchedLoader, batch: Any) -> None:
        loader, trains = watched.loader(), sys.modules["torch"].is_grad_enabled()
        watched.totals["with_gradients"] += trains
        if trains and loader is not None and loaders.must_differ_by_rank(loader):
            watched.digests.append(digest(batch))
        if len(watched.digests) == _BATCHES_COMPARED and not splits_a_model():
            self.state.send(
                "first_batches", loader=watched.number, rank=self.rank, digests=watched.digests
            )

    @careful
    def _ended(self, watched: WatchedLoader, error: BaseException, waited: float) -> None:
        if isinstance(error, StopIteration):
            watched.totals["completed"] += 1
            if self.world > 1:
                ended = {"rank": self.rank, "batches": watched.batches}
                self.state.send("pass_ended", loader=watched.number, **ended)
            watched.set_epoch.end_epoch()
            watched.began = 0.0
        else:
            self.state.dump_stacks()
            if not watched.stock:
                explain_refusal(self.state, watched, error)
            lines = str(error).strip().splitlines() or [""]
            text = f"{type(error).__name__}: {lines[0][:300]}".removesuffix(": ")
            if lines[0].startswith("Caught "):  # A worker's error, whose last line is the cause.
                text = lines[-1][:300]
            # torch's timeout is a plain RuntimeError.
            timed_out = "timed out" in text and not isinstance(error, StokerError)
            self.state.send(
                "raised",
                loader=watched.number,
                text=text,
                waited=waited,
                interrupted=not isinstance(error, Exception),
                timed_out=timed_out or isinstance(error, LoaderTimeoutError),
            )
        self.state.flush()

    @careful
    def flush(self) -> None:
        self._next_flush = (now := monotonic()) + flush_gap(now - self._began)
        self.settle()
        totals, self._totals = self._totals, Tally()
        self.numbers[UNSENT_BATCHES] = 0
        each, paths = {}, {}
        for number, watched in list(self.known.items()):
            if watched.totals:
                each[number], watched.totals = watched.totals, Tally()
                if own := getattr(watched.loader(), "__dict__", {}).get("_loader_state"):
                    paths[number] = own.stats.speedups, own.stats.slow_paths
        if totals or each:
            self.state.send(
                "loop",
                rank=self.rank,
                totals=totals,
                loaders=each,
                paths=paths,
                spans=self._spans.take(),
                rounds=self._rounds.take(),
                memory=anonymous_bytes(),
            )

    def close(self) -> None:
        for watched in self.known.values():
            if watched.optimizer_hook:
                watched.optimizer_hook.remove()
