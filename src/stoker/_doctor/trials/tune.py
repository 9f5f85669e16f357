"""The task of `stoker doctor --tune`: timing a script's loaders under one setting after another."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from stoker._doctor.agent.steps import batch_length
from stoker._doctor.trials import twins
from stoker._engine.loader_state import loader_state_of
from stoker._engine.settings import count_workers
from stoker._integrations.split_streams import most_workers
from stoker._integrations.workers_flag import workers_for
from stoker._launch.options import run_options
from stoker._system.host import available_memory, cores_of_rank

_SECONDS = 30.0  # Of timed reading, shared by about ten trials.
_MOST_LOADERS = 3
_MOST_WORKERS = 32
_GAIN = 1.1  # Less than this could be noise, and earns no flag.
Settings = dict[str, Any]


def try_out(named: dict[str, Any]) -> Iterator[dict[str, Any]]:
    tuner = Tuner(list(named.values())[:_MOST_LOADERS])
    own = 0.0 if run_options().get("hangs") else tuner.measure(None)
    tuner.search()
    threads = tuner.best | {"threads": 16, "workers": tuner.cores}
    with_threads = tuner.measure(threads) if tuner.waits_for_storage else 0.0
    yield {
        "own": own,
        "best": (tuner.best, tuner.rate),
        "with_threads": (threads, with_threads) if with_threads > _GAIN * tuner.rate else None,
        "trials": tuner.trials,
    }


class Tuner:
    """A search for the settings under which an epoch of all the loaders takes least time."""

    def __init__(self, loaders: list[Any]) -> None:
        self._loaders, self._seconds = loaders, _SECONDS / 10 / len(loaders)
        self.cores = cores_of_rank()
        self.trials: list[tuple[Settings | None, float]] = []
        self.best: Settings = {k: v for k, v in run_options().items() if k == "workers"}
        self.rate = 0.0
        self.waits_for_storage = False

    def search(self) -> None:
        self.rate = self.measure(self.best)
        own = max(loader.num_workers for loader in self._loaders)
        most = max(most_workers(loader.dataset) for loader in self._loaders)
        # A leak can be held to a budget only in workers.
        counts = {int(min(self.cores, most)), *([] if "memory" in run_options() else [0])} - {own}
        for count in sorted(counts, reverse=True) if most else ():
            self._try(workers=count)
        count = max(self.cores, own)
        while count < min(_MOST_WORKERS, most):
            if not self._try(workers=(count := min(_MOST_WORKERS, 4 * count))):
                break
        self.waits_for_storage = self.best.get("workers", own) not in (
            *range(self.cores + 1),
            "auto",
        )
        self._try(speedups=False)
        self._try(cache="auto")

    def _try(self, **change: Any) -> bool:
        if is_better := (rate := self.measure(self.best | change)) > _GAIN * self.rate:
            self.best, self.rate = self.best | change, rate
        return is_better

    def measure(self, settings: Settings | None) -> float:
        """Samples a second over all loaders, or 0 on an error. None is the script as it is."""
        try:
            rates = [self._rate(loader, settings) for loader in self._loaders]
            sizes = [_size(loader) for loader in self._loaders]
            rate = sum(sizes) / sum(size / rate for size, rate in zip(sizes, rates, strict=True))
        except Exception:
            rate = 0.0
        self.trials.append((settings, rate))
        return rate

    def _rate(self, loader: Any, settings: Settings | None) -> float:
        if settings is None:
            twin = twins.on_stoker(loader) if hasattr(loader, "stats") else twins.on_torch(loader)
        else:
            wanted = count_workers(settings.get("workers", loader.num_workers))
            count = workers_for(most_workers(loader.dataset), loader.num_workers, wanted)
            held = {} if count == wanted else {"workers": count}
            twin = twins.on_stoker(loader, **settings | held)
        caches = settings is not None and "cache" in settings
        with twins.trial(loader, twin, keeps_cache=caches):
            rate = twins.samples_per_second(twin, loader.batch_size, self._seconds)
        return self._cached_rate(loader, twin, rate) if caches else rate

    def _cached_rate(self, loader: Any, twin: Any, first_rate: float) -> float:
        """Read the same batches again. Samples for which there is no room go at the first rate."""
        first, samples = loader_state_of(twin).stats._copy(), 0
        with twins.trial(loader, twin):
            started = time.perf_counter()
            for batch in itertools.islice(twin, first.batches if first.cache.bytes else 0):
                samples += batch_length(batch, loader.batch_size)
            seconds = time.perf_counter() - started
        if not samples:
            return 0.0
        needed = first.cache.bytes * max(1, _size(loader) / first.samples)
        held = min(1.0, available_memory() / 2 / needed)
        return 1 / (held * seconds / samples + (1 - held) / first_rate)


def _size(loader: Any) -> int:
    try:
        return max(1, len(loader.dataset))
    except (TypeError, NotImplementedError):
        return 10_000
