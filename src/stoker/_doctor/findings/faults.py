"""Findings that need no timing: a worker that cannot start or is stuck, and repeats."""

import re
from collections import defaultdict
from collections.abc import Iterator

from stoker._doctor.findings.finding import (
    COSTS_NO_TIME,
    ENDS_THE_RUN,
    Finding,
    counted,
    duration,
    finding,
    load_place,
    offer,
    own_line,
)
from stoker._doctor.run import Loader, Run, Stall

_EVIDENCE = "path", "items", "repairable"  # Of a note on repeats.


def fault_findings(run: Run) -> Iterator[Finding]:
    for loader in run.loaders.values():
        stalls = [one for one in run.stalls if one.loader == loader.number]
        if unreachable := _cannot_reach(loader):
            yield unreachable
            stalls = [one for one in stalls if one.outcome == "ended"]  # Others are its effect.
        if stalls:
            stall = stalls[0]
            seconds = run.ranks[stall.rank].seconds
            if not stall.went_on or stall.seconds >= seconds / 10:
                yield _stuck(loader, stall, seconds)
        yield from _repeats(loader)
        if padded := _padded(loader):
            yield padded


def _cannot_reach(loader: Loader) -> Finding | None:
    method, name = loader.info["start_method"], loader.info["dataset"]
    by_value = offer(loader, "sends such definitions by value")
    if note := loader.notes.get("unpicklable"):
        what = note["path"] or f"Part of {name}"
        message = f"{what} cannot be pickled, so it cannot be sent to a worker under {method}"
        if re.search("lambda|local object|<locals>", note["text"]):
            fix = f"Define it at the top level of a module, as a function or class.{by_value}"
        else:
            fix = (
                "Keep only its path or settings on the dataset, and create it in each worker: on "
                "first use in __getitem__, or in worker_init_fn."
            )
        place = note["place"] or loader.info["place"]
    elif note := loader.notes.get("died_starting"):
        message = (
            f"Each worker dies under {method} while it rebuilds {name}, before its first sample"
        )
        place = note["place"] or loader.info["place"]
        if "bootstrapping phase" in note["text"]:
            note = note | {"text": "it runs the script again, which starts workers of its own"}
            fix = 'Put the script\'s top-level code under `if __name__ == "__main__":`.'
        elif "__main__" in note["text"] or "__mp_main__" in note["text"]:
            message += ". A new process cannot import what a notebook or __main__ defines"
            fix = f"Move the definition into a .py file and import it from there.{by_value}"
            missing = loader.info["dataset"].rpartition(" ")[2] in note["text"]
            place = load_place(loader) if missing else place
        else:
            fix = "Make the dataset and its module load in a new process, or use num_workers=0."
    else:
        return None
    return finding(
        "cannot-reach-worker",
        place,
        ENDS_THE_RUN,
        f"{message}: {note['text']}",
        fix,
        error=note["text"],
        path=note.get("path"),
        start_method=method,
    )


def _stuck(loader: Loader, stall: Stall, seconds: float) -> Finding:
    place, function = own_line(stall.stack) or (load_place(loader), "")
    how_long = duration(stall.seconds)
    if lost := loader.notes.get("lost_batch"):
        place = loader.info["collate_place"] or load_place(loader)
        message = (
            "A worker dropped a batch that it could not pickle, and the loop waited "
            f"{how_long} for it: {lost['text']}"
        )
        fix = "Return only tensors, arrays and plain values from __getitem__ and collate_fn."
    elif stall.work:
        who = "A worker" if loader.info["workers"] else "The training process"
        work = stall.work + (" of its stream" if loader.info["stream"] and stall.sample else "")
        after = {
            "timed out": ", until the loader timed out",
            "passed": ", and then went on",
            "ended": ", until its process was ended",
        }
        message = (
            f"{who} was stuck on {work} for {how_long}{function and f', in {function}'}"
            f"{after.get(stall.outcome, '')}."
        )
        fix = (
            "Load that sample alone to see what it waits for, and give the call a timeout. If it "
            'is a lock or a thread pool from before the fork, use multiprocessing_context="spawn".'
        )
    else:
        message = f"The loop waited {how_long} for a batch that no worker was loading."
        fix = (
            "See the training process's stack: a sampler that blocks, or a worker that never "
            "started, does this. Set timeout= on the loader to turn the hang into an error."
        )
    same: defaultdict[str, list[str]] = defaultdict(list)
    for name, stack in sorted(stall.stacks.items(), key=lambda item: item[1] != stall.stack):
        same[stack].append(name)
    return finding(
        "stuck-worker",
        place,
        stall.seconds / seconds if stall.went_on else ENDS_THE_RUN,
        message,
        fix,
        sample=stall.sample,
        work=stall.work,
        seconds=stall.seconds,
        rank=stall.rank,
        pid=stall.pid,
        stacks={", ".join(names): stack for stack, names in same.items()},
    )


def _repeats(loader: Loader) -> Iterator[Finding]:
    for kind, code in (
        ("same_draws", "repeated-randomness"),
        ("same_items", "repeated-samples"),
        ("same_order", "repeated-samples"),
    ):
        if note := loader.notes.get(kind):
            message, _, fix = note["text"].partition(". ")
            evidence = {key: value for key, value in note.items() if key in _EVIDENCE}
            epochs = max(share.loop["epochs"] for share in loader.ranks.values())
            place = note.get("place") or load_place(loader)
            evidence |= {"workers": loader.info["workers"], "epochs": int(epochs)}
            yield finding(code, place, COSTS_NO_TIME, f"{message}.", fix, **evidence)


def _padded(loader: Loader) -> Finding | None:
    trains = any(share.loop["trains"] for share in loader.ranks.values())
    if not loader.taken or trains or "gathered" in loader.notes:
        return None
    one = next(iter(loader.taken.values()))
    world, length = one["world"], one["length"]
    taken = one["taken"] * world if one["even"] else sum(x["taken"] for x in loader.taken.values())
    # More repeats than ranks is no padding: every rank reads the whole set, on purpose.
    if not 0 < taken - length < world or (not one["even"] and one["taken"] == length):
        return None
    return finding(
        "padded-evaluation",
        loader.info["place"],
        COSTS_NO_TIME,
        f"To give {world} ranks equal shares the sampler repeats "
        f"{counted(taken - length, 'sample')}: {taken:,} are scored of {length:,}, so a metric "
        "over all ranks is off.",
        "Return each sample's index, and drop repeated indices after gathering the results. With "
        "stoker.DataLoader, loader.gather(values) does this.",
        dataset_length=length,
        samples_scored=taken,
        repeated=taken - length,
        ranks=world,
    )
