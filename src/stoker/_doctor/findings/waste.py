"""Findings about work whose result is thrown away, in a loader that keeps the loop waiting."""

from collections.abc import Iterator

from stoker._doctor.agent.sample_steps import DECODING, READING
from stoker._doctor.findings.costs import WAITING, Costs, worst_costs
from stoker._doctor.findings.finding import WORTH_A_FINDING, Finding, finding
from stoker._doctor.findings.remedies import remedy
from stoker._doctor.run import Run
from stoker._util.sizes import format_bytes

_OVERSIZED = 16  # Times the pixels that are kept.
_LEAST_WASTED_BYTES = 32_000


def waste_findings(run: Run) -> Iterator[Finding]:
    for loader in run.loaders.values():
        costs = worst_costs(run, loader)
        if costs and costs.waited * costs.own_doing() >= WORTH_A_FINDING * costs.seconds:
            # Just ahead of the finding for the same wait, which says less.
            cost = 1.01 * costs.waited / costs.seconds
            rules = _oversized_images, _wasted_reads, _lost_cache
            yield from filter(None, (rule(costs, cost) for rule in rules))


def _oversized_images(costs: Costs, cost: float) -> Finding | None:
    fetch, loop, share = costs.share.fetch, costs.share.loop, costs.steps().get(DECODING, 0)
    decoded = fetch["decoded_pixels"] / max(1, fetch["decodings_seen"])
    kept = loop["pixels"] / max(1, loop["weighed"])
    if not kept or decoded < _OVERSIZED * kept or share < 0.2:
        return None
    return finding(
        "oversized-images",
        costs.place("running", phase="loading"),
        cost,
        f"Images of {decoded / 1e6:.2g} megapixels are decoded whole, {decoded / kept:.0f} times "
        f"the pixels that reach the batch. Decoding alone is {share:.0%} of a sample's time.",
        'Store them smaller, once. Or call image.draft("RGB", size) right after Image.open, which '
        "decodes a JPEG file at down to an eighth of its size, and changes the pixels a little.",
        decoded_pixels=decoded,
        used_pixels=kept,
    )


def _wasted_reads(costs: Costs, cost: float) -> Finding | None:
    used, steps = costs.share.batch_bytes / costs.batch_size, costs.steps()
    read, from_disk = costs.mean("read_bytes"), costs.mean("disk_bytes")
    if from_disk > 2 * max(used, read) + _LEAST_WASTED_BYTES:
        read, is_mapped = from_disk, True
    elif read > 4 * used + _LEAST_WASTED_BYTES and steps.get(DECODING, 0) < 0.2:
        is_mapped = False
    else:
        return None
    if not is_mapped and steps.get(WAITING, 0) + steps.get(READING, 0) < 0.3:
        return None
    cause, fix = (
        (
            "The system reads ahead around each row of a mapped file, in vain when shuffled.",
            "Read rows with os.pread, or call array._mmap.madvise(mmap.MADV_RANDOM) once.",
        )
        if is_mapped
        else (
            "Most of what is read is dropped.",
            remedy(costs)
            or 'Read only the part that a sample needs, as np.load(path, mmap_mode="r") does, or '
            "store the samples as they are used: stoker.pack(dataset, path).",
        )
    )
    return finding(
        "wasted-reads",
        costs.place(phase="loading"),
        cost,
        f"More bytes are read than used: {format_bytes(read)} for each sample of "
        f"{format_bytes(used)}. {cause}",
        fix,
        bytes_read_per_sample=read,
        bytes_used_per_sample=used,
    )


def _lost_cache(costs: Costs, cost: float) -> Finding | None:
    memo, info = costs.loader.notes.get("memo"), costs.loader.info
    if not memo or info["persistent"] or costs.epochs < 2 or not costs.share.loop["completed"]:
        return None
    return finding(
        "lost-cache",
        memo["place"],
        cost,
        f"The cache {memo['path']} fills in the workers, {memo['entries']:,} entries in "
        "each, and is thrown away with them when each epoch ends. No later epoch gets a hit.",
        "Wrap the dataset in stoker.cached(), which all workers and epochs share. With "
        "persistent_workers=True it would last, but each worker would need its own copy.",
        path=memo["path"],
        entries=memo["entries"],
    )
