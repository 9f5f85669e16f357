"""The task of `stoker doctor --tune`: timing a script's loaders under one setting after another."""

from collections.abc import Iterator
from typing import Any

from stoker._doctor.trials.pace import Settings, batches_in, pace_under
from stoker._integrations.split_streams import most_workers
from stoker._launch.options import run_options
from stoker._system.host import cores_of_rank

_SECONDS = 30.0  # Of timed reading, shared by about ten trials.
_MOST_LOADERS = 3
_MOST_WORKERS = 32
_GAIN = 1.2  # Less than this could be noise, and earns no flag.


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
            paces = [
                (batches_in(one), pace_under(one, settings, self._seconds)) for one in self._loaders
            ]
            samples = sum(batches * pace.batch_size for batches, pace in paces)
            rate = samples / sum(batches * pace.batch_seconds for batches, pace in paces)
        except Exception:
            rate = 0.0
        self.trials.append((settings, rate))
        return rate
