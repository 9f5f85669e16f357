"""`stoker.verify(loader)`: the first batches of torch's engine and of stoker's, compared."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from stoker._doctor.report.source import plain
from stoker._doctor.trials import twins
from stoker._doctor.trials.comparison import FieldDigest, digest_batch, first_difference
from stoker._engine.settings import options_of
from stoker._util.errors import StokerError

SECONDS = 10.0
_MOST_BATCHES = 64
Digests = list[dict[str, FieldDigest]]


@dataclass
class Verification:
    """The outcome for one loader. It is true if the batches were identical."""

    name: str
    # "identical"; "different"; "unrepeatable" if torch's own runs differ; or "failed".
    outcome: str = "identical"
    batches: int = 0
    difference: str | None = None  # The first batch, sample and field that differ; or the error.
    torch_samples_per_second: float | None = None
    stoker_samples_per_second: float | None = None
    speedups: dict[str, int] = field(default_factory=dict)
    slow_paths: dict[str, int] = field(default_factory=dict)
    refusal: str | None = None  # What stoker raises with its repairs on, where torch goes on.

    @property
    def identical(self) -> bool:
        return self.outcome == "identical"

    def __bool__(self) -> bool:
        return self.identical

    def __str__(self) -> str:
        verdicts = {
            "identical": f"identical in the first {self.batches} batches.",
            "different": f"stoker differs from torch at {self.difference}. torch's loader repeats "
            "itself, so unless the dataset depends on the loader this is a fault of stoker's: try "
            "--no-speedups, and please report it.",
            "unrepeatable": "the dataset differs from itself: two runs of torch's own loader with "
            f"the same seeds differ at {self.difference}. It draws from a generator that is not "
            "seeded, or from the time or a changing file, so nothing can be compared.",
            "failed": f"could not be compared, since torch's own loader {self.difference}",
        }
        lines = [f"{self.name}: {verdicts[self.outcome]}"]
        theirs, ours = self.torch_samples_per_second, self.stoker_samples_per_second
        if theirs and ours:
            rates = f"torch {theirs:,.0f} samples/s, stoker {ours:,.0f} samples/s"
            lines.append(f"{rates} ({ours / theirs:.2f}x)")
            lines.append(f"sped up: {', '.join(self.speedups) or 'no step of __getitem__'}")
        if self.refusal:
            lines.append(f"with its defaults, stoker raises: {self.refusal}")
        if self.slow_paths:
            lines.append(f"left to the libraries: {', '.join(self.slow_paths)}")
        return plain("\n  ".join(lines))


def verify(loader: DataLoader[Any]) -> Verification:
    """Compare the first batches of torch's engine and of stoker's, bit for bit, and time both.

    Both run with `loader`'s settings under the same seeds. It prints and returns the outcome, takes
    about ten seconds, and leaves the loader and the random generators as they were.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(f"stoker.verify takes a DataLoader, not {type(loader).__name__}")
    result = compare(loader, type(loader.dataset).__name__, SECONDS)
    print(result, flush=True)
    return result


def try_out(loaders: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The task of `stoker verify`."""
    for name, loader in loaders.items():
        result = compare(loader, name, min(SECONDS, 2.5 * SECONDS / len(loaders)))
        yield {"identical": result.identical, "text": str(result)}


def compare(loader: Any, name: str, seconds: float) -> Verification:
    def by_torch(count: int, limit: float = math.inf) -> tuple[Digests, str | None]:
        with twins.trial(loader, twins.on_torch(loader)) as twin:
            return _read(twin, count, limit)

    theirs, error = by_torch(_MOST_BATCHES, seconds / 4)
    result = Verification(name, batches=len(theirs) - bool(error))
    if not result.batches:
        result.outcome, result.difference = "failed", f"raised {error}" if error else "is empty."
        return result
    twin = twins.on_stoker(loader, seeding="worker", repair=False, threads=1, on_error="raise")
    options = options_of(loader)
    difference = None
    for _ in range(2 if options.cache or options.cache_path else 1):  # Then from the cache.
        with twins.trial(loader, twin, keeps_cache=True):
            difference = difference or first_difference(
                theirs, _read(twin, len(theirs), math.inf)[0]
            )
    stats = twin.stats()
    twin.close()
    result.speedups, result.slow_paths = stats.speedups, stats.slow_paths
    if difference:
        own = first_difference(theirs, by_torch(len(theirs))[0])
        result.outcome, result.difference = (
            "unrepeatable" if own else "different",
            own or difference,
        )
    if not error:
        with twins.trial(loader, twins.on_torch(loader)) as one:
            rate = twins.samples_per_second(one, loader.batch_size, seconds / 4)
        result.torch_samples_per_second = rate
        try:
            with twins.trial(loader, twins.on_stoker(loader)) as one:
                rate = twins.samples_per_second(one, loader.batch_size, seconds / 4)
            result.stoker_samples_per_second = rate
        except StokerError as refusal:
            result.refusal = str(refusal)
    return result


def _read(twin: Any, count: int, seconds: float) -> tuple[Digests, str | None]:
    """An error ends the reading, and is compared by its type."""
    digests: Digests = []
    deadline = time.monotonic() + seconds
    try:
        for batch in itertools.islice(twin, count):
            digests.append(digest_batch(batch))
            if time.monotonic() > deadline and len(digests) > 1:
                break
    except Exception as error:
        digests.append({"batch": FieldDigest(f"an error, {type(error).__name__}", [])})
        return digests, f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]:.300}"
    return digests, None
