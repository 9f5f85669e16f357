"""Everything that is known about a run: the trace's messages, folded into bounded totals."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from stoker._doctor.timeline import Timeline
from stoker._doctor.trace import StackSample, Tally
from stoker._guards.cloned_generators import GLOBAL_NAMES, DrawEvidence, RepeatedRandomness
from stoker._guards.repeats import RepeatedStream

Message = dict[str, Any]

_MOST_LINES = 2000
_MOST_ROUNDS = 64
_MOST_PASSES = 1000


@dataclass
class LoaderOnRank:
    """One loader on one rank: the loop's side, the loading side, and the lines that were seen."""

    loop: Tally = field(default_factory=Tally)
    fetch: Tally = field(default_factory=Tally)
    lines: Counter[StackSample] = field(default_factory=Counter)
    worker_cores: dict[int, list[int]] = field(default_factory=dict)  # By worker.
    first_batches: list[int | None] = field(default_factory=list)  # Their digests.
    passes: list[int] = field(default_factory=list)  # The batches so far, as each pass ended.
    speedups: dict[str, int] = field(default_factory=dict)
    slow_paths: dict[str, int] = field(default_factory=dict)

    @property
    def waited(self) -> float:
        return sum(self.loop[name] for name in ("start", "wait", "release", "close"))

    @property
    def batch_bytes(self) -> float:
        return self.loop["bytes"] / max(1, self.loop["weighed"])


@dataclass
class Loader:
    """All that was measured of one loader, over all ranks."""

    number: int
    info: Message
    ranks: defaultdict[int, LoaderOnRank] = field(default_factory=lambda: defaultdict(LoaderOnRank))
    phases: Tally = field(default_factory=Tally)
    crowding: Tally = field(default_factory=Tally)
    notes: dict[str, Message] = field(default_factory=dict)  # The first message of each kind.
    # By setting: a batch's seconds, and the share of its cores that other jobs left to the trial.
    trials: dict[str, list[float]] = field(default_factory=dict)
    taken: dict[int, Message] = field(default_factory=dict)
    # By rank and worker. A young process may still be warming up, so the oldest is heard.
    growth: dict[tuple[int, int | None], Message] = field(default_factory=dict)
    copies: dict[tuple[int, int | None], Message] = field(default_factory=dict)
    randomness: defaultdict[int, RepeatedRandomness] = field(
        default_factory=lambda: defaultdict(RepeatedRandomness)
    )
    streams: dict[int, tuple[float, RepeatedStream]] = field(default_factory=dict)


@dataclass
class Rank:
    """All that was measured of one training process."""

    loop: Tally = field(default_factory=Tally)
    rounds: dict[tuple[int, ...], Tally] = field(default_factory=dict)
    last_batch: float = 0.0
    last_alive: float = 0.0
    stack_outside: str = ""  # Where it was when it was stopped, long after its last batch.

    @property
    def seconds(self) -> float:
        return self.loop["wait"] + self.loop["busy"]

    @property
    def device_idle_share(self) -> float | None:
        """The part of the loop's waiting for which its device was idle, if that was measured."""
        return (
            self.loop["device_idle"] / self.loop["device_wait"]
            if self.loop["device_wait"]
            else None
        )


@dataclass
class Stall:
    """A wait in which nothing made progress."""

    loader: int
    rank: int
    pid: int  # Of the process that is stuck.
    work: str
    sample: int | None
    seconds: float = 0.0
    outcome: str = "stuck"  # Or "timed out", "passed", or "ended" with its worker.
    stacks: dict[str, str] = field(default_factory=dict)
    stack: str = ""

    @property
    def went_on(self) -> bool:
        return self.outcome in ("passed", "ended")


class Run:
    """All that was measured of one command."""

    def __init__(self, command: str, has_step: bool = True) -> None:
        self.command = command
        self.target = ["SCRIPT"]  # The command, as `stoker run` takes it.
        self.has_step = has_step
        self.loaders: dict[int, Loader] = {}
        self.ranks: defaultdict[int, Rank] = defaultdict(Rank)
        self.timeline = Timeline()
        self.stalls: list[Stall] = []
        self.crash: Message | None = None
        self.runs_python = self.built_loader = False
        self.troubles: dict[str, None] = {}
        self.ending = "finished"  # Or "failed", "interrupted", "time", "hung" or "memory".
        self.status: int | None = None
        self.available_memory = 0
        self.memory_limit = 0

    @property
    def batches(self) -> int:
        shares = (share for loader in self.loaders.values() for share in loader.ranks.values())
        return int(sum(share.loop["batches"] for share in shares))

    def fold(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "loader":
            number = message["loader"]
            self.loaders.setdefault(number, Loader(number, message)).info = message
            self.timeline.origin = self.timeline.origin or message["time"]
        elif kind == "python":
            self.runs_python = True
        elif kind == "built":
            self.built_loader = True
        elif kind == "crash" and not message["starting"]:
            self.crash = self.crash or message
        elif kind == "trouble" and len(self.troubles) < 5:
            self.troubles[message["text"]] = None
        elif kind == "loop":
            self._fold_loop(message)
        elif loader := self.loaders.get(message.get("loader", -1)):
            _fold_loaders(loader, message)
            if kind == "fetch" and message["worker"] is not None:
                track = message["rank"], loader.number, message["worker"]
                self.timeline.add(track, message["spans"], message["time"], message["memory"])

    def _fold_loop(self, message: Message) -> None:
        rank = self.ranks[message["rank"]]
        rank.loop.add(message["totals"])
        rank.last_batch = message["spans"][-1][1] if message["spans"] else rank.last_batch
        for number, values in message["loaders"].items():
            if int(number) in self.loaders:
                self.loaders[int(number)].ranks[message["rank"]].loop.add(values)
        for number, paths in message["paths"].items():
            if int(number) in self.loaders:
                share = self.loaders[int(number)].ranks[message["rank"]]
                share.speedups, share.slow_paths = paths
        for order, rounds, together in message["rounds"]:
            if tuple(order) in rank.rounds or len(rank.rounds) < _MOST_ROUNDS:
                counts = rank.rounds.setdefault(tuple(order), Tally())
                counts.add({"rounds": rounds, "together": together})
        track = message["rank"], None, None
        self.timeline.add(track, message["spans"], message["time"], message["memory"])


def _fold_loaders(loader: Loader, message: Message) -> None:
    """Take in a message about one loader."""
    match message["kind"]:
        case "fetch":
            _fold_fetch(loader, message)
        case "draws":
            _fold_draws(loader, message)
        case "digests":
            _fold_digests(loader, message)
        case "worker":
            loader.phases.add({"workers": 1, **message["phases"]})
        case "trial":
            loader.trials[message["name"]] = message["figures"]
        case "share":
            loader.taken[message["rank"]] = message
        case "first_batches":
            loader.ranks[message["rank"]].first_batches = message["digests"]
        case "pass_ended":
            if len(passes := loader.ranks[message["rank"]].passes) < _MOST_PASSES:
                passes.append(message["batches"])
        case kind:
            loader.notes.setdefault(kind, message)


def _fold_fetch(loader: Loader, message: Message) -> None:
    share, who = loader.ranks[message["rank"]], (message["rank"], message["worker"])
    share.fetch.add(message["totals"])
    for *sighting, weight in message["lines"]:
        share.lines[StackSample(*sighting)] += weight
    if len(share.lines) > _MOST_LINES:
        share.lines = Counter(dict(share.lines.most_common(_MOST_LINES // 2)))
    if message["worker"] is not None:
        share.worker_cores[message["worker"]] = message["cores"]
    if message["memo"]:
        loader.notes["memo"] = message["memo"]
    oldest = loader.growth.get(who)
    if not oldest or oldest["pid"] == message["pid"] or oldest["loads"] < message["loads"]:
        loader.growth[who] = {name: message[name] for name in ("pid", "loads", "leak")}
    if message.get("copies"):
        worst = loader.copies.setdefault(who, message["copies"])
        if message["copies"]["copied"] > worst["copied"]:
            loader.copies[who] = message["copies"]


def _fold_draws(loader: Loader, message: Message) -> None:
    judge = loader.randomness[message["rank"]]
    draws = [
        DrawEvidence(path, start, tuple(later), same)
        for path, start, later, same in message["draws"]
    ]
    if text := judge.add(message["worker"], message["epoch"], draws):
        seeded = judge.path in GLOBAL_NAMES
        place = loader.info["init_place"] if seeded else message["places"][judge.path]
        # stoker seeds the global generators whatever happens, and another unless the user does.
        is_unseeded = all(one.continued for one in draws) and not loader.info["init_place"]
        is_mended = (seeded or is_unseeded) and not loader.info["stream"]
        note = {"text": text, "path": judge.path, "place": place, "repairable": is_mended}
        loader.notes.setdefault("same_draws", note)


def _fold_digests(loader: Loader, message: Message) -> None:
    epoch, judge = loader.streams.get(message["rank"], (None, RepeatedStream()))
    if epoch != message["epoch"]:
        judge = RepeatedStream()
    loader.streams[message["rank"]] = message["epoch"], judge
    if text := judge.add(message["worker"], message["digests"]):
        loader.notes.setdefault("same_items", {"text": text, "items": len(message["digests"])})
