"""Findings about ranks that get the same samples, or unequal numbers of batches."""

import itertools
from collections.abc import Iterator

from stoker._doctor.findings.finding import COSTS_NO_TIME, ENDS_THE_RUN, Finding, finding
from stoker._doctor.run import Loader, Run


def rank_findings(run: Run) -> Iterator[Finding]:
    for loader in run.loaders.values():
        yield from filter(None, (_same_samples(loader), _unequal_batches(run, loader)))


def _same_samples(loader: Loader) -> Finding | None:
    first, *others = [share.first_batches for share in loader.ranks.values()] or [[]]
    if not others or len(set(first) - {None}) < 2 or any(one != first for one in others):
        return None
    return finding(
        "repeated-samples",
        loader.info["load_place" if loader.info["stream"] else "place"] or loader.info["place"],
        COSTS_NO_TIME,
        f"All {len(others) + 1} ranks receive the same samples, so each trains on duplicates.",
        "Split the stream by rank as well as by worker, as stoker.Stream does."
        if loader.info["stream"]
        else "Give the loader a DistributedSampler.",
        ranks=len(others) + 1,
    )


def _unequal_batches(run: Run, loader: Loader) -> Finding | None:
    """An evaluation may differ by rank on purpose, so it counts only if the run has gone wrong."""
    trains = any(share.loop["with_gradients"] for share in loader.ranks.values())
    if not trains and run.ending in ("finished", "time"):
        return None
    for (short, one), (long, other) in itertools.permutations(loader.ranks.items(), 2):
        reached = [*other.passes, int(other.loop["batches"])]
        for before, ended, further in zip([0, *one.passes], one.passes, reached, strict=False):
            if further > ended:
                return finding(
                    "unequal-batches",
                    loader.info["place"],
                    COSTS_NO_TIME if run.ending == "finished" else ENDS_THE_RUN + 1,
                    f"The ranks have unequal numbers of batches: rank {short} ended after "
                    f"{ended - before} batches, while rank {long} went on to {further - before}. "
                    "A collective in the loop, such as DDP's backward pass, then hangs.",
                    'Give every rank as many, or pass even_ranks="stop" or "repeat" to '
                    "stoker.DataLoader.",
                    batches={str(short): ended - before, str(long): further - before},
                )
    return None
