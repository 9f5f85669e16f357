"""Where one loader's time goes on one rank: for a sample, and at the start of an epoch."""

from collections import Counter
from typing import Any

from stoker._doctor.findings.finding import Place, load_place
from stoker._doctor.run import Loader, Run


class Costs:
    """Times for a sample are in seconds, and leave out the wait for a core (`queued`)."""

    def __init__(self, run: Run, loader: Loader, rank: int) -> None:
        self.loader, self.rank, self.share = loader, rank, loader.ranks[rank]
        self.workers: int = loader.info["workers"]
        self.seconds = max(run.ranks[rank].seconds, 1e-9)
        loop, fetch = self.share.loop, self.share.fetch
        self.epochs, self.batches = max(1, loop["epochs"]), max(1, loop["batches"])
        # An epoch's first batch pays for opening and warming, so it counts only if there is no other.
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
        # Under a crowded GIL or hypervisor a thread can seem blocked, and is never seen to be.
        seen = self._seen()
        if seen.total() > 1 and not seen["unknown"]:
            waiting = (seen["waiting"] + seen["sleeping"]) / seen.total()
            self.blocked = min(self.blocked, 1.5 * waiting * self.mean("split_seconds"))
        self.only_sleeps = seen["sleeping"] > 9 * seen["waiting"]
        self.collate = self.mean("collate")
        self.pin, self.sampler = loop["pin"] / delivered, loop["sampler"] / detailed
        self.receive = max(0, loop["receive_cpu"] / detailed - self.sampler) if self.workers else 0
        self.load = self.compute + self.blocked
        self.transfer = self.collate + self.send + self.receive + self.pin
        self.busy_share = fetch["seconds"] / max(1, self.workers) / self.seconds

        stalled = sum(
            one.seconds for one in run.stalls if (one.loader, one.rank) == (loader.number, rank)
        )
        self.waited = max(0, self.share.waited - stalled)
        self.start = min(self.waited, loop["start"] + loop["close"])
        self.launching, self.setup = self._setup()

    def mean(self, name: str, per: str = "split_samples") -> float:
        fetch = self.share.fetch
        count = sum(fetch[prefix + per] for prefix in self._prefixes)
        return sum(fetch[prefix + name] for prefix in self._prefixes) / count if count else 0.0

    def _seen(self) -> Counter[str]:
        seen: Counter[str] = Counter()
        for (_, _, _, state), weight in self.share.lines.items():
            seen[state] += weight
        return seen

    def _setup(self) -> tuple[float, float]:
        """Return the time until workers began to load, and all that is not ordinary loading."""
        loop, fetch = self.share.loop, self.share.fetch
        if not loop["batches"] and not fetch["samples"]:
            launching = loop["start"] if self.loader.phases["workers"] and self.workers else 0.0
            return launching, launching
        firsts = max(1, fetch["firsts"])
        first = fetch["first_split_seconds"] / firsts
        usual = min(first, 1.5 * self.mean("split_seconds") * fetch["first_split_samples"] / firsts)
        launching = min(fetch["until_first"], max(0, loop["start"] - first * self.epochs))
        warming = min((first - usual) * self.epochs, loop["start"] - launching)
        closing = loop["close"] if self.workers and not self.loader.info["stream"] else 0
        return launching, min(self.start, launching + warming + closing)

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
        launching = self.launching / self.epochs if any(means.values()) else 0
        split = {
            name: launching * mean / (sum(means.values()) or 1) for name, mean in means.items()
        }
        split["first_batch"] = loop["start"] / self.epochs - launching
        return split | {"shutdown": loop["close"] / self.epochs}

    def per_sample(self) -> dict[str, float]:
        return {
            "compute": self.compute,
            "storage": self.blocked,
            "waiting_for_core": self.queued,
            "collate": self.collate,
            "send": self.send,
            "receive": self.receive,
            "pin": self.pin,
            "sampler": self.sampler,
        }

    def hottest(self, *states: str, count: int = 5) -> list[dict[str, Any]]:
        """List the user's lines by their share of the time that was seen in `states`."""
        lines: Counter[tuple[str, int]] = Counter()
        calls: dict[tuple[str, int], str] = {}
        for (file, line, called, state), weight in self.share.lines.most_common():
            if not states or state in states or state == "unknown":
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
        ]

    def place(self, *states: str) -> Place:
        own = [one for one in self.hottest(*states) if one["file"] and one["share"] > 0.1]
        return (own[0]["file"], own[0]["line"]) if own else load_place(self.loader)


def worst_costs(run: Run, loader: Loader) -> Costs | None:
    """Return the costs on the rank that waits longest for this loader."""
    ranks = [rank for rank in loader.ranks if rank in run.ranks]
    worst = max(ranks, key=lambda rank: loader.ranks[rank].waited, default=None)
    return None if worst is None else Costs(run, loader, worst)
