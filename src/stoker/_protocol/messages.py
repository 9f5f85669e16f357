"""What the trainer and its workers say to each other, whatever carries it."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker._checkpoint.cursor import Cursor
from stoker._file_cache.file_cache import FileCache
from stoker._file_cache.location import CacheOptions
from stoker._guards.dataset_changes import Changes
from stoker._inspect.known import is_known
from stoker._inspect.objects import package_of
from stoker._sampling.reader import Reader
from stoker._speedups.runtime.session import Usage
from stoker._transport.serialization import SerializedBatch


@dataclass
class WorkerSpec:
    """All that a worker needs of one loader. It is sent as one object, so aliases survive."""

    name: int
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    workers: int
    batched: bool
    is_stream: bool
    batch_size: int | None
    drop_last: bool
    threads: int
    skips_errors: bool
    speedups: bool
    draws_as_torch: bool = False  # Each worker is seeded once, and loads what torch's would.
    stateless: bool = False  # The user has said that no sample depends on who loads it, or when.
    repairs: bool = False  # Whether to mend the mistakes that torch's loader lets pass.
    persists: bool = False  # Whether the workers are to serve further epochs.
    is_shuffled: bool = False  # Whether the sampler is known to draw each epoch's order.
    times_reads: bool = False  # For the advice in `stoker run`'s summary.
    cache: FileCache | None = None  # Set as an epoch begins.
    node_cache: tuple[CacheOptions, str] | None = None  # In its place on Ray, with a job's name.

    def roots(self) -> dict[str, Any]:
        """The user's objects, by the names that messages give them."""
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def has_users_init(self) -> bool:
        """Whether there is a `worker_init_fn` other than a framework's, which only seeds."""
        function = getattr(self.worker_init_fn, "func", self.worker_init_fn)
        is_frameworks = package_of(function) in ("lightning", "lightning_fabric", "transformers")
        return function is not None and not is_frameworks

    @functools.cached_property
    def is_stateless(self) -> bool:
        """Whether a sample is known, or said, to be the same whoever loads it, and whenever.

        The trainer asks before it starts the workers, which then have the answer.
        """
        if self.is_stream or self.stateless:
            return not self.is_stream
        return self.worker_init_fn is None and is_known(self.dataset, self.collate_fn)


class LastSample(NamedTuple):
    """The last sample that a lost worker loaded, for a check on its replacement."""

    keys: Any  # Of its batch.
    position: int  # Of its batch.
    round: int
    row: int  # WHOLE_BATCH for the result of `__getitems__`.
    hash: int
    draws: Any  # The global generators before it, unless it was seeded by its place.


class Begin(NamedTuple):
    """Start an epoch as logical worker `worker` of a job."""

    spec: int
    worker: int
    base_seed: int
    round: int  # Earlier epochs that persistent workers served; they are set up only once.
    cursor: Cursor | None  # Where to pick a stream up.
    changes: Changes | None = None  # To the trainer's dataset, since persistent workers started.
    is_midway: bool = False  # It replaces a worker, or resumes, so earlier draws are missing.
    reader: Reader | None = None  # For a stream.
    last_sample: LastSample | None = None  # Of the worker that this one replaces.


class Mode(enum.IntEnum):
    """How much of a batch a task loads."""

    WHOLE = 0
    PROBE = 1  # As WHOLE, but report the first sample's size, and stop there if it is large.
    PART = 2


class Task(NamedTuple):
    """An order to load a batch, or some of its rows."""

    id: int
    spec: int
    batch: int
    worker: int
    keys: Any
    position: int  # Of the batch's first sample in the epoch.
    size: int  # Rows in the whole batch.
    mode: int = Mode.WHOLE.value
    first_row: int = 0
    part: int = 0
    large: int = 0  # For PROBE: the batch bytes from which to stop.
    excluded: tuple[int, ...] = ()  # Rows that kill workers, and are skipped.
    serial: bool = False  # No threads, so that a crash points at one sample.
    switched_off: tuple[tuple[str, str], ...] = ()  # Speedups that failed a check in any process.
    is_offered: bool = False  # It may have gone to another worker; see `WorkerStatus.take`.


class Allowance(NamedTuple):
    """Private growth past which a worker retires. None: only when the host is nearly full."""

    nbytes: int | None


class Failure(NamedTuple):
    """An exception in a form that always travels."""

    kind: SerializedBatch | None  # Its class.
    text: str


class Skip(NamedTuple):
    """A sample that was left out, and why."""

    row: int
    where: str
    reason: str
    key: Any = None  # Where a stream can tell: the shard, and the position in it.
    files: str = ""  # Those that it had opened, as words to follow its name.


class Sized(NamedTuple):
    """The answer to a PROBE. If `stopped`, the task is over and the worker keeps the sample."""

    task: int
    nbytes: int = 0
    divisible: bool = False
    stopped: bool = False
    computes: bool = False  # The sample took a core, as opposed to waiting for I/O.


class Done(NamedTuple):
    """The answer to a task."""

    task: int
    serialized: SerializedBatch | None  # Or a PART's rows. None on failure, or with no row left.
    nbytes: int = 0  # Of the whole batch.
    rows: int = 0
    seconds: float = 0.0
    failure: Failure | None = None
    skips: tuple[Skip, ...] = ()
    cursor: Cursor | None = None  # For a stream; its `saved` is serialized.
    sources: dict[int, tuple[int, float]] | None = None  # For a Mix: samples and seconds.
    in_place: bool = False
    speedups: Usage | None = None
    mark: tuple[int, int, Any] | None = None  # The last three fields of a `LastSample`.


class Note(NamedTuple):
    """Evidence for the trainer's guards."""

    spec: int
    worker: int
    topic: str
    content: Any


class Vitals(NamedTuple):
    """A worker's report on its memory and time."""

    growth: int
    busy_seconds: float  # Spent on tasks since the last report,
    blocked_seconds: float  # and of that, neither computing nor waiting for a core.


class Retiring(NamedTuple):
    """The worker has outgrown its allowance and takes no more tasks."""

    growth: int


class CannotStart(NamedTuple):
    """A worker's last message, if it could not rebuild the dataset or take another's place."""

    text: str


class Died(NamedTuple):
    """From the pool, not from the worker."""

    how: str  # Such as "(pid 12) is killed by signal: Killed".
    activity: list[tuple[int, int]]  # The (task, row) pairs that it was busy with.
    last_words: str = ""


Command = Begin | Task | Allowance
Reply = Done | Sized | Note | Vitals | Retiring | CannotStart | Died
