"""Where one loader's time goes on one rank: for a sample, and at the start of an epoch."""

from collections import Counter
from typing import Any

from stoker._doctor.findings.finding import WORTH_A_FINDING, Place, load_place
from stoker._doctor.run import Loader, Run

WAITING = "waiting for storage"
_MOST_STEPS, _LEAST_STEP = 12, 0.005
_LONGEST_WARM_UP = 20.0
_STEPLESS = 0.85  # A loop that waits for more of its time than this does little else.
_UNSEEN_PART_OF_A_STALL = 1.0  # Before it is noticed, and while its stacks are collected.


class Costs:
    """A loader's times on one rank, in seconds. A sample's leave out its wait for a core."""

    def __init__(self, run: Run, loader: Loader, rank: int) -> None:
        self.loader, self.rank, self.share = loader, rank, loader.ranks[rank]
        self.workers: int = loader.info["workers"]
        self.seconds = max(run.ranks[rank].seconds, 1e-9)
        stalls = [one for one in run.stalls if (one.loader, one.rank) == (loader.number, rank)]
        self.stalled = sum(one.seconds + _UNSEEN_PART_OF_A_STALL for one in stalls)
        loop, fetch = self.share.loop, self.share.fetch
        self.epochs, self.batches = max(1, loop["epochs"]), max(1, loop["batches"])
        # An epoch's first batch pays for opening and warming, so it counts only if it is alone.
        self._prefixes = [""] if fetch["split_samples"] else ["first_"]
        samples = max(1, fetch["samples"])
        self.batch_size = loader.info["batch_size"] or max(1, samples / self.batches)
        delivered = self.batches * self.batch_size
        detailed = max(1, loop["detailed_batches"]) * self.batch_size
        scale = loop["wait"] / (loop["detailed_wait"] or 1)
        self.sampling, self.unpickling = loop["sampler"] * scale, loop["unpickle"] * scale

        self.send = fetch["send"] / samples
        self.compute = self.mean("compute") + max(0, self.mean("helped") - self.send)
        self.blocked, self.queued = self.mean("blocked"), self.mean("queued")
        # stoker copies each sample to its row at once, so the clocks book that as loading.
        phases = self._seen("phase", "running", "unknown")
        placing = self.compute * phases["placing"] / (phases["placing"] + phases["loading"] or 1)
        self.compute, self.collate = self.compute - placing, self.mean("collate") + placing
        # A thread seems blocked, and is never seen to be, if its helpers or its GIL are crowded.
        seen = self._seen("state")
        if seen.total() > 1 and not seen["unknown"]:
            waiting = (seen["waiting"] + seen["sleeping"]) / seen.total()
            self.blocked = min(self.blocked, 1.5 * waiting * self.mean("split_seconds"))
        # The batches that were taken apart may lack the rare slow ones, which the profiler saw.
        missed = self._seconds_per_sample() - 1.25 * self.mean("split_seconds")
        if missed > 0 and seen.total() > 0.3:
            waiting = (seen["waiting"] + seen["sleeping"]) / seen.total()
            computing = self.compute / (self.compute + self.queued or 1)
            self.blocked += missed * waiting
            self.compute += missed * (1 - waiting) * computing
            self.queued += missed * (1 - waiting) * (1 - computing)
        # Or they may hold more than their share of those.
        if usual := self._seconds_per_sample():
            self.blocked = min(self.blocked, 1.25 * usual)
            self.compute = min(self.compute, 1.25 * usual)
        # On crowded cores a sleeper seems to wait at times. Two that share a lock wait by half.
        self.only_sleeps = seen["sleeping"] > 3 * seen["waiting"]
        self.release = loop["release"] / delivered
        self.pin, self.sampler = loop["pin"] / delivered, loop["sampler"] / detailed
        self.receive = max(0, loop["receive_cpu"] / detailed - self.sampler) if self.workers else 0
        self.load = self.compute + self.blocked
        self.transfer = self.collate + self.send + self.receive + self.release + self.pin
        self.busy_share = fetch["seconds"] / max(1, self.workers) / self.seconds
        self.workers_idle = self.busy_share < 0.6

        # Where processes stay for later epochs, their first start is warm-up.
        stays = self.epochs > 1 and (loader.info["persistent"] or not self.workers)
        warm_up = loop["opening"] if stays and loop["opening"] < _LONGEST_WARM_UP else 0.0
        self.waited = max(0, self.share.waited - self.stalled - warm_up)
        self.start = min(self.waited, loop["start"] + loop["close"] - warm_up)
        # A wait costs nothing while the device still has work.
        if (idle := run.ranks[rank].device_idle_share) is not None:
            self.waited, self.start = self.waited * idle, self.start * idle
        self.launching, setup = self._setup()
        self.setup = max(0, min(self.start, setup - warm_up))

    def starting(self) -> float:
        """Return the part of the wait that the starts of epochs are to answer for.

        That takes in the whole wait for a first batch, where workers keep up once they are going.
        More workers would not shorten it, unless they share that batch.
        """
        worth, steady = WORTH_A_FINDING * self.seconds, self.waited - self.start
        has_steps = self.waited < _STEPLESS * self.seconds
        per_epoch = self.batches / self.epochs
        is_ahead = has_steps or not self.workers <= per_epoch <= 2 * self.workers
        keeps_up = self.workers and is_ahead and steady < max(worth, self.start / 2)
        return self.start if keeps_up or self.setup >= max(worth, 0.6 * self.start) else self.setup

    def mean(self, name: str, per: str = "split_samples") -> float:
        fetch = self.share.fetch
        count = sum(fetch[prefix + per] for prefix in self._prefixes)
        return sum(fetch[prefix + name] for prefix in self._prefixes) / count if count else 0.0

    def _seconds_per_sample(self) -> float:
        fetch = self.share.fetch
        later = fetch["samples"] - fetch["first_split_samples"]
        seconds = max(0.0, fetch["seconds"] - fetch["first_split_seconds"] - self.stalled)
        return seconds / later if later > 0 else 0.0

    def _seen(self, field: str, *states: str) -> Counter[str]:
        seen: Counter[str] = Counter()
        for sighting, weight in self.share.lines.items():
            if not states or sighting.state in states:
                seen[getattr(sighting, field)] += weight
        return seen

    def own_doing(self) -> float:
        """Return the part of a sample's time that is left without other jobs on the cores."""
        crowding, work = self.loader.crowding, self.compute + self.collate
        crowd = max(1, crowding["threads"] / (crowding["cores"] or 1))
        usual = work * crowd + self.blocked
        return min(1, usual / (work + self.blocked + self.queued or 1)) if usual else 1

    def _setup(self) -> tuple[float, float]:
        """Return the time until workers began to load, and all that is not ordinary loading."""
        loop, fetch = self.share.loop, self.share.fetch
        if not loop["batches"] and not fetch["samples"]:
            launching = loop["start"] if self.loader.phases["workers"] and self.workers else 0.0
            return launching, launching
        firsts = max(1, fetch["firsts"])
        first = fetch["first_split_seconds"] / firsts
        each = max(self.mean("split_seconds"), self._seconds_per_sample())
        usual = min(first, 1.5 * each * fetch["first_split_samples"] / firsts)
        launching = min(fetch["until_first"], max(0, loop["start"] - first * self.epochs))
        warming = min((first - usual) * self.epochs, loop["start"] - launching)
        closing = loop["close"] if self.workers and not self.loader.info["stream"] else 0
        return launching, max(launching, loop["start_sampler"]) + warming + closing

    def start_phases(self) -> dict[str, float]:
        """Split an epoch's start. Workers start side by side or in turn, so scale their means."""
        phases, loop = self.loader.phases, self.share.loop
        workers = max(1, phases["workers"])
        pickling = loop["pickling"] / max(1, loop["pickled"])
        means = {
            "process_start": max(0, phases["process"] / workers - pickling),
            "imports": phases["imports"] / workers,
            "sending_dataset": phases["sending"] / workers + pickling,
        }
        sampling = loop["start_sampler"] / self.epochs
        launching = max(0, self.launching / self.epochs - sampling) if any(means.values()) else 0
        split = {
            name: launching * mean / (sum(means.values()) or 1) for name, mean in means.items()
        }
        split["sampler"] = sampling
        split["first_batch"] = max(0, loop["start"] / self.epochs - launching - sampling)
        return split | {"shutdown": loop["close"] / self.epochs}

    def per_sample(self) -> dict[str, float]:
        return {
            "compute": self.compute,
            "storage": self.blocked,
            "waiting_for_core": self.queued,
            "collate": self.collate,
            "send": self.send,
            "receive": self.receive,
            "free": self.release,
            "pin": self.pin,
            "sampler": self.sampler,
        }

    def steps(self) -> dict[str, float]:
        """Return each step's share of a sample's time, the largest first."""
        seen: Counter[str] = Counter()
        for one, weight in self.share.lines.items():
            waits = one.state in ("waiting", "sleeping") and self.blocked > self.compute / 20
            is_loading = one.phase == "loading"
            seen[WAITING if waits else one.step if is_loading else "collating"] += weight
        # The profiler takes a wait for a core for running. The clocks tell the two apart.
        if seen[WAITING] and (running := seen.total() - seen[WAITING]):
            seen[WAITING] = running * self.blocked / (self.compute + self.collate or 1e-9)  # type: ignore[assignment]
        shares = ((name, weight / seen.total()) for name, weight in seen.most_common(_MOST_STEPS))
        return {name: share for name, share in shares if share >= _LEAST_STEP}

    def hottest(self, *states: str, phase: str = "", count: int = 5) -> list[dict[str, Any]]:
        """List the user's lines by their share of the time that was seen in `states`."""
        lines: Counter[tuple[str, int]] = Counter()
        calls: dict[tuple[str, int], str] = {}
        for (file, line, called, state, during, _), weight in self.share.lines.most_common():
            if (not states or state in (*states, "unknown")) and phase in ("", during):
                lines[file, line] += weight
                calls.setdefault((file, line), called)
        return [
            {
                "file": file,
                "line": line,
                "calls": calls[file, line],
                "share": weight / lines.total(),
            }
            for (file, line), weight in lines.most_common(count)
            if file or calls[file, line]  # Or it is stoker's own work.
        ]

    def place(self, *states: str, phase: str) -> Place:
        lines = self.hottest(*states, phase=phase)
        if own := [one for one in lines if one["file"] and one["share"] > 0.1]:
            return own[0]["file"], own[0]["line"]
        return (
            self.loader.info["collate_place"] if phase == "collating" else load_place(self.loader)
        )


def worst_costs(run: Run, loader: Loader) -> Costs | None:
    """Return the costs on the rank that waits longest for this loader."""
    ranks = [rank for rank in loader.ranks if rank in run.ranks]
    worst = max(ranks, key=lambda rank: loader.ranks[rank].waited, default=None)
    return None if worst is None else Costs(run, loader, worst)
