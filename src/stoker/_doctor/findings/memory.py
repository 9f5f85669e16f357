"""Findings about memory that grows or is copied."""

from collections import defaultdict
from collections.abc import Iterator

from stoker._doctor.findings.finding import (
    WILL_END_THE_RUN,
    Finding,
    counted,
    duration,
    finding,
    load_place,
)
from stoker._doctor.run import Loader, Message, Run
from stoker._util.sizes import MB, format_bytes

_KEPT = 24 * MB
_NATIVE = 40 * MB
_FREED_EACH_EPOCH = 100 * MB  # Less than this, in workers that end with the epoch, harms nobody.
_FREED_ONCE = 64 * MB
_COPIED = 32 * MB  # Any fork copies some 10 MB, and more once it collects garbage.


def memory_findings(run: Run) -> Iterator[Finding]:
    causes: defaultdict[object, list[tuple[Loader, Message]]] = defaultdict(list)
    for loader in run.loaders.values():
        for leak in _leaks(run, loader):
            place = leak["place"] or load_place(loader)
            causes[leak["path"] is None, load_place(loader)[0]].append(
                (loader, leak | {"at": place})
            )
        if note := loader.notes.get("kept_batches"):
            yield _kept_batches(run, loader, note)
        if copied := _copy_on_write(run, loader):
            yield copied
    owned = {leak["pid"] for leaks in causes.values() for _, leak in leaks if leak["path"]}
    for leaks in causes.values():
        by_name: defaultdict[str, list[tuple[Loader, Message]]] = defaultdict(list)
        for loader, leak in leaks:
            # Where loaders share a process, one's objects look native to the other.
            if leak["path"] or leak["pid"] not in owned:
                by_name[(leak["path"] or [""])[-1]].append((loader, leak))
        yield from (_leak(run, same) for same in by_name.values() if _is_large(same))


def _is_large(leaks: list[tuple[Loader, Message]]) -> bool:
    return any(leak["grown"] >= (_KEPT if leak["path"] else _NATIVE) for _, leak in leaks)


def _kept_batches(run: Run, loader: Loader, note: Message) -> Finding:
    message, _, fix = note["text"].partition(". ")
    batch = max((share.batch_bytes for share in loader.ranks.values()), default=0)
    rate = batch / (loader.info["batch_size"] or 1) / 1000
    left = run.available_memory * note["seconds"] / note["bytes"]
    where = f"They pile up in {note['path']}, at" if note["path"] else "That is"
    return finding(
        "kept-objects",
        note["place"],
        WILL_END_THE_RUN + 1 / (1 + left),
        f"{message}. {where} {rate:,.0f} MB per 1,000 samples. At this rate memory runs out in "
        f"{duration(left)}.",
        "Keep only the fields that you need, or reduce each batch to a result."
        if note["path"]
        else fix,
        path=note["path"] or "the loop",
        mb_per_1000_samples=rate,
        grown_bytes=note["bytes"],
        seconds_until_out_of_memory=left,
    )


def _ends_with_epoch(loader: Loader) -> bool:
    completed = any(share.loop["completed"] for share in loader.ranks.values())
    return bool(completed and loader.info["workers"] and not loader.info["persistent"])


def _leaks(run: Run, loader: Loader) -> list[Message]:
    growing = [one["leak"] | {"pid": one["pid"]} for one in loader.growth.values() if one["leak"]]
    has_owner = "kept_batches" in loader.notes or any(
        leak["path"] and leak["grown"] >= _KEPT / 2 for leak in growing
    )
    leaks = [
        leak
        for leak in growing
        # A cache that is still filling up to a limit of its own, which fits, is no leak.
        if not leak["bound"] or leak["bound"] * len(growing) > run.memory_limit / 4
        if leak["grown"] > 0 and (leak["path"] or not has_owner)
    ]
    again = any(share.loop["epochs"] > 1 for share in loader.ranks.values())
    harmless = _FREED_EACH_EPOCH if again else _FREED_ONCE
    freed = _ends_with_epoch(loader) and sum(one["grown"] for one in leaks) < harmless
    return [] if freed else leaks


def _leak(run: Run, leaks: list[tuple[Loader, Message]]) -> Finding:
    loader, worst = max(leaks, key=lambda pair: (bool(pair[1]["place"]), pair[1]["grown"]))
    grown = sum(leak["grown"] for _, leak in leaks)
    left = run.available_memory / sum(leak["per_second"] for _, leak in leaks)
    where = counted(len(leaks), "worker") if loader.info["workers"] else "the training process"
    growth = (
        f"{worst['per_sample'] / 1000:,.0f} MB per 1,000 samples, {format_bytes(grown)} so far in "
        f"{where}. At this rate memory runs out in {duration(left)}"
    )
    growth += ", unless the epoch ends first." if _ends_with_epoch(loader) else "."
    evidence = {
        "mb_per_1000_samples": worst["per_sample"] / 1000,
        "grown_bytes": grown,
        "processes": len(leaks),
        "workers": min(one.info["workers"] for one, _ in leaks),
        "seconds_until_out_of_memory": left,
    }
    cost = WILL_END_THE_RUN + 1 / (1 + left)
    if worst["path"] is None:
        message = f"Memory grows, and no Python object of the dataset holds it: {growth}"
        fix = (
            "Close or free what each sample opens in native code (a decoder, a reader, a buffer), "
            'or update that library. Until then, stoker.DataLoader(memory="2GB") recycles workers.'
        )
        return finding("native-leak", worst["at"], cost, message, fix, **evidence)
    path = worst["name"]
    fix = (
        "Keep what one sample needs in local variables (copy a row before adding to it), or give "
        "the cache a limit. stoker.cached(dataset) keeps decoded samples once, for all workers."
    )
    message = f"Objects pile up in {path}: {growth}"
    return finding("kept-objects", worst["at"], cost, message, fix, path=path, **evidence)


def _copy_on_write(run: Run, loader: Loader) -> Finding | None:
    copies = list(loader.copies.values())
    worst = max(copies, key=lambda one: one["copied"], default=None)
    if worst is None or min(worst["copied"], worst["objects"]) < _COPIED:
        return None
    total = sum(one["copied"] for one in copies)
    return finding(
        "copy-on-write",
        worst["place"] or load_place(loader),
        min(1.0, total / run.memory_limit),
        f"Forked workers copy {worst['path']} by reading it, since that writes each object's "
        f"reference count: {format_bytes(total)} so far in {counted(len(copies), 'worker')}. Its "
        f"objects take about {format_bytes(worst['objects'])}, and each worker may copy them all.",
        "Hold the rows in one buffer instead of as many Python objects: a numpy array (not of "
        "dtype object), an Arrow table, or stoker.Records(rows).",
        path=worst["path"],
        copied_bytes=total,
        copied_bytes_per_worker=worst["copied"],
        object_bytes=worst["objects"],
        workers=len(copies),
    )
