"""`stoker.verify(loader)`: the first batches of torch's engine and of stoker's, compared."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from stoker._doctor.report.source import plain
from stoker._doctor.trials import cpu_time, forks, twins
from stoker._doctor.trials.comparison import (
    FieldDigest,
    digest_batch,
    first_difference,
    repeating_fields,
)
from stoker._engine.settings import options_of
from stoker._loader.summary import rate
from stoker._speedups.runtime import paths
from stoker._util.errors import StokerError
from stoker._util.patching import attribute_set

SECONDS = 10.0
_MOST_BATCHES = 64
_TURNS = 3
_LONGEST_RUN = 120.0
_SWITCHED_OFF = " is switched off"
_ERROR = "an error, "
Digests = list[dict[str, FieldDigest]]


@dataclass
class Verification:
    """The outcome for one loader. It is true if something was compared, and nothing differed."""

    name: str
    # "identical", "different" or "failed". If torch's own runs differ, the fast paths are compared
    # instead: "paths-identical", "paths-different", or "unrepeatable" if none is taken.
    outcome: str = "identical"
    batches: int = 0
    difference: str | None = None  # The first batch, sample and field that differ; or the error.
    torch_samples_per_second: float | None = None
    stoker_samples_per_second: float | None = None
    cpu_time: str | None = None  # Both sides' for a sample, with their spread.
    unit: str = "sample"  # Or "batch", if the loader does not batch.
    speedups: dict[str, int] = field(default_factory=dict)
    slow_paths: dict[str, int] = field(default_factory=dict)
    refusal: str | None = None  # What stoker raises with its repairs on, where torch goes on.

    @property
    def identical(self) -> bool:
        return self.outcome in ("identical", "paths-identical")

    def __bool__(self) -> bool:
        return self.identical

    def __str__(self) -> str:
        verdicts = {
            "identical": f"identical in the first {self.batches} batches.",
            "different": f"stoker differs from torch at {self.difference}. torch's loader repeats "
            "that, so unless the dataset depends on the loader this is a fault of stoker's: try "
            "--no-speedups, and please report it.",
            "unrepeatable": "the dataset differs from itself: two runs of torch's own loader with "
            f"the same seeds differ at {self.difference}. It draws from a generator that is not "
            "seeded, or from the time or a changing file, and it takes no fast path, so "
            "nothing can be compared.",
            "paths-identical": f"every fast path gave its library's result in {self.batches} "
            "batches. The batches themselves cannot be compared, since they differ between two "
            "runs of torch's own loader.",
            "paths-different": f"the fast path {self.difference} differs from its library. Pass "
            "--no-speedups, and please report it.",
            "failed": f"could not be compared, since torch's own loader {self.difference}",
        }
        lines = [f"{self.name}: {verdicts[self.outcome]}"]
        theirs, ours = self.torch_samples_per_second, self.stoker_samples_per_second
        if theirs and ours:
            lines.append(f"torch {rate(theirs, self.unit)}, stoker {rate(ours, self.unit)}")
            lines.append(f"CPU time for each {self.unit}: {self.cpu_time}")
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
    trials = _Trials(loader)
    theirs, error = trials.first_by_torch(seconds / 4)
    result = Verification(name, batches=len(theirs) - bool(error))
    if not result.batches:
        result.outcome, result.difference = "failed", f"raised {error}" if error else "is empty."
        return result
    difference, result.speedups, result.slow_paths = trials.run(_by_stoker, theirs, None)
    if difference:
        again = trials.run(_by_torch, len(theirs), math.inf)[0]
        if own := first_difference(theirs, again):
            difference = _lasting_difference(trials, theirs, again)
        result.outcome = "different" if difference else "unrepeatable"
        result.difference = difference or own
    if result.outcome == "unrepeatable" and result.speedups:
        checks_all = _CheckAll(loader.worker_init_fn)
        _, result.speedups, result.slow_paths = trials.run(_by_stoker, theirs, checks_all)
        result.outcome = "paths-identical"
        if wrong := [one for one in result.slow_paths if one.endswith(_SWITCHED_OFF)]:
            result.outcome = "paths-different"
            result.difference = ", ".join(one.removesuffix(_SWITCHED_OFF) for one in wrong)
    if not error:
        _time(trials, result, seconds / 2)
    return result


def _lasting_difference(trials: "_Trials", theirs: Digests, again: Digests) -> str | None:
    """An error of stoker's, or a difference in a field that torch repeats, if two runs show it."""
    if len(theirs) != len(again) or any(map(_is_error, theirs + again)):
        return None
    run = functools.partial(trials.run, _by_stoker, theirs, None, repeating_fields(theirs, again))
    difference = run()[0]
    return difference if difference and difference == run()[0] else None


def _is_error(batch: dict[str, FieldDigest]) -> bool:
    return batch["batch"].form.startswith(_ERROR)


def _only(fields: set[str] | None, digests: Digests) -> Digests:
    return [
        one if fields is None or _is_error(one) else {k: v for k, v in one.items() if k in fields}
        for one in digests
    ]


class _Trials:
    """Runs over one loader, each on a fresh copy of its dataset.

    Workers have their own copies. A loader without any is read in a fork. If its dataset does not
    work in one, as on a GPU, `twins.trial` has to undo what each run changes.
    """

    def __init__(self, loader: Any) -> None:
        self.loader, self._forks = loader, forks.CAN_FORK and not loader.num_workers

    def first_by_torch(self, seconds: float) -> tuple[Digests, str | None]:
        read = functools.partial(_by_torch, self.loader, _MOST_BATCHES, seconds)
        found = forks.result_of(read, seconds + twins.PATIENCE) if self._forks else None
        self._forks = bool(found and found[0] and not found[1])
        return found if self._forks and found else read()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        call = functools.partial(function, self.loader, *arguments)
        if (found := forks.result_of(call, _LONGEST_RUN) if self._forks else call()) is None:
            raise StokerError("a copy of the loader failed or hung while it was read")
        return found


class _CheckAll:
    """A `worker_init_fn` after which each use of a fast path is compared with its library."""

    def __init__(self, function: Callable[[int], None] | None) -> None:
        self._function = function

    def __call__(self, worker: int) -> None:
        paths.CHECKED_EVERY = 1
        if self._function is not None:
            self._function(worker)


def _by_torch(loader: Any, count: int, seconds: float) -> tuple[Digests, str | None]:
    with twins.trial(loader, twins.on_torch(loader)) as twin:
        return _read(twin, count, seconds)


def _by_stoker(
    loader: Any, theirs: Digests, checks_all: _CheckAll | None, fields: set[str] | None = None
) -> tuple[Any, ...]:
    """The first difference from torch's batches, and the paths that were taken and left."""
    twin = twins.on_stoker(loader, seeding="worker", repair=False, threads=1, on_error="raise")
    vars(twin).update(worker_init_fn=checks_all or loader.worker_init_fn)
    options, difference = options_of(loader), None
    with attribute_set(paths, "CHECKED_EVERY", 1 if checks_all else paths.CHECKED_EVERY):
        for _ in range(2 if options.cache or options.cache_path else 1):  # Then from the cache.
            with twins.trial(loader, twin, keeps_cache=True):
                ours = _read(twin, len(theirs), math.inf)[0]
            difference = difference or first_difference(_only(fields, theirs), _only(fields, ours))
    stats = twin.stats()
    twin.close()
    return difference, stats.speedups, stats.slow_paths


def _time(trials: _Trials, result: Verification, seconds: float) -> None:
    """The two take turns, so that a busy moment shows in the spread."""
    theirs: list[cpu_time.Stretch] = []
    ours: list[cpu_time.Stretch] = []
    deadline = time.monotonic() + seconds * 0.75
    for _ in range(_TURNS):
        theirs += trials.run(_stretches, twins.on_torch, seconds / 2 / _TURNS)
        if isinstance(found := trials.run(_stretches, twins.on_stoker, seconds / 2 / _TURNS), str):
            result.refusal = found
            return
        ours += found
        if time.monotonic() > deadline:
            break
    if theirs and ours:
        result.torch_samples_per_second = cpu_time.samples_per_second(theirs)
        result.stoker_samples_per_second = cpu_time.samples_per_second(ours)
        result.cpu_time = cpu_time.comparison(theirs, ours, trials.loader.batch_size or 1)
        result.unit = "batch" if trials.loader.batch_sampler is None else "sample"


def _stretches(loader: Any, make_twin: Callable[[Any], Any], seconds: float) -> Any:
    """Or the text of stoker's refusal."""
    try:
        with twins.trial(loader, make_twin(loader)) as twin:
            return cpu_time.stretches_of(loader, twin, seconds)
    except StokerError as refusal:
        return str(refusal) if make_twin is twins.on_stoker else []
    except Exception:  # Timing reads further than the comparison, whose outcome still stands.
        return []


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
        digests.append({"batch": FieldDigest(f"{_ERROR}{type(error).__name__}", [])})
        return digests, f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]:.300}"
    return digests, None
