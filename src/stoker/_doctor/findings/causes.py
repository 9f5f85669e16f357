"""The findings that explain why one loader keeps the loop waiting."""

from stoker._doctor.findings.costs import Costs
from stoker._doctor.findings.finding import Finding, counted, duration, finding, short
from stoker._doctor.run import Run
from stoker._probes.host import format_bytes

_CROWDED = 2.75  # Threads that want a core, for each core.
_LARGE_READ = 512_000
_PHASE_NAMES = {
    "process_start": "process start",
    "imports": "imports",
    "sending_dataset": "sending the dataset",
    "first_batch": "first batch",
    "shutdown": "shutdown",
}


def steady_cause(run: Run, costs: Costs, seconds: float) -> Finding:
    """Name the one cause of `seconds` of waiting, once an epoch is under way."""
    cost = seconds / costs.seconds
    if costs.sampling > seconds / 2:
        return _slow_sampler(costs, cost)
    # While workers idle, what the loop waits for is its own unpickling of their batches.
    receiving = costs.busy_share < 0.6 and costs.unpickling > 0.6 * seconds
    working = costs.compute + costs.transfer
    if (
        costs.blocked > max(costs.compute, costs.transfer, (working + costs.queued) / 2)
        and not receiving
    ):
        return _slow_storage(run, costs, cost)
    crowding = costs.loader.crowding
    if crowding["looks"] >= 3 and crowding["threads"] > _CROWDED * crowding["cores"]:
        return _oversubscribed(costs, cost)
    if receiving or costs.transfer > costs.load:
        return _slow_transfer(costs, cost)
    return _slow_transform(costs, cost)


def _who(costs: Costs) -> str:
    return "Workers" if costs.workers else "With no workers, the loop's own process must"


def _slow_storage(run: Run, costs: Costs, cost: float) -> Finding:
    files, read = costs.mean("files", "files_samples"), costs.mean("read_bytes")
    size = read * (costs.loader.info["length"] or 0)
    limit = "bandwidth" if read / max(1, files) > _LARGE_READ else "latency"
    rate = read * costs.share.fetch["samples"] / costs.seconds
    message = (
        f"{_who(costs)} wait rather than compute: {duration(costs.blocked)} of waiting and "
        f"{duration(costs.compute)} of work for each sample, which opens {files:.3g} files and reads "
        f"{format_bytes(read)}. "
    )
    if limit == "bandwidth":
        message += f"The limit is bandwidth, at {format_bytes(rate)}/s."
        fix = "Copy the data to a faster local disk, or store it smaller (resized, compressed)."
    else:
        message += "The limit is latency"
        message += f", {duration(costs.blocked / files)} a file." if files >= 0.5 else "."
        fix = (
            "Overlap the waits, with more workers or stoker.DataLoader(threads=16). Better, read a "
            "few large files from a local disk: stoker.pack(dataset, path), or stoker.cached(dataset)."
        )
    if size > run.memory_limit:
        message += (
            f" The data, about {format_bytes(size)}, is larger than RAM and cannot stay cached."
        )
    return finding(
        "slow-storage",
        costs.place("waiting", "sleeping"),
        cost,
        message,
        fix,
        share_of_run=cost,
        wait_ms_per_sample=costs.blocked * 1000,
        compute_ms_per_sample=costs.compute * 1000,
        files_per_sample=files,
        bytes_per_sample=read,
        disk_bytes_per_sample=costs.mean("disk_bytes"),
        bytes_per_second=rate,
        limit=limit,
        larger_than_ram=size > run.memory_limit,
        lines=costs.hottest("waiting", "sleeping"),
    )


def _lines(costs: Costs) -> str:
    named = [
        f"{short((one['file'], one['line'])) if one['file'] else one['calls']} ({one['share']:.0%})"
        for one in costs.hottest("running", count=3)
        if one["share"] >= 0.05 and (one["file"] or one["calls"])
    ]
    return f" Hottest: {', '.join(named)}." if named else ""


def _slow_transform(costs: Costs, cost: float) -> Finding:
    cores = costs.loader.info["cores"] // len(costs.loader.ranks)
    fix = "Make the hottest line cheaper, do its work once ahead of training (stoker.cached), or move it to the device."
    if costs.workers < cores:
        fix = f"Raise num_workers from {costs.workers} towards {cores}, the cores there are. Or m{fix[1:]}"
    return finding(
        "slow-transform",
        costs.place("running"),
        cost,
        f"{_who(costs)} compute for {duration(costs.compute)} a sample.{_lines(costs)}",
        fix,
        share_of_run=cost,
        compute_ms_per_sample=costs.compute * 1000,
        workers=costs.workers,
        cores=costs.loader.info["cores"],
        lines=costs.hottest("running"),
    )


def _slow_sampler(costs: Costs, cost: float) -> Finding:
    return finding(
        "slow-transform",
        costs.loader.info["sampler_place"] or costs.loader.info["place"],
        cost,
        f"The sampler, which runs in the loop's own process, takes {duration(costs.sampler)} a sample.",
        "Compute the whole order at once when the epoch begins, or move the work to the dataset.",
        share_of_run=cost,
        sampler_ms_per_sample=costs.sampler * 1000,
    )


def _slow_transfer(costs: Costs, cost: float) -> Finding:
    info, loop = costs.loader.info, costs.share.loop
    receive = max(
        costs.receive * costs.batch_size,
        costs.unpickling / costs.batches * (costs.busy_share < 0.6),
    )
    parts = {
        "collating": costs.collate * costs.batch_size,
        "sending": costs.send * costs.batch_size,
        "receiving": receive,
        "pinning": costs.pin * costs.batch_size,
    }
    size, load = loop["bytes"] / max(1, loop["weighed"]), costs.load * costs.batch_size
    largest, place = max(parts, key=parts.__getitem__), info["place"]
    if largest == "collating" and info["collate_place"]:
        place = costs.place() if costs.collate > costs.load else info["collate_place"]
        fix = "Make collate_fn cheaper: fill one array for the batch, and do per-sample work once, ahead."
    elif size < 1_000_000:
        workers = "num_workers=0, " if costs.workers else ""
        fix = (
            f"Each batch has a fixed cost, whatever its size. Use {workers}larger batches with fewer "
            "tensors in them, __getitems__ to slice a batch at once, or stoker.DataLoader."
        )
    else:
        fix = (
            "Send fewer bytes (uint8, converted on the device) as a few large tensors, or use "
            "stoker.DataLoader, which collates straight into shared memory that it reuses."
        )
    listed = ", ".join(f"{name} {duration(part)}" for name, part in parts.items() if part > 1e-5)
    return finding(
        "slow-transfer",
        place,
        cost,
        f"Moving a batch of {format_bytes(size)} takes {duration(sum(parts.values()))} ({listed}), "
        f"and loading it {duration(load)}.",
        fix,
        share_of_run=cost,
        batch_bytes=size,
        load_ms_per_batch=load * 1000,
        **{f"{name}_ms_per_batch": part * 1000 for name, part in parts.items()},
    )


def _oversubscribed(costs: Costs, cost: float) -> Finding:
    crowding = costs.loader.crowding
    threads, processes, cores = (
        crowding[name] / crowding["looks"] for name in ("threads", "processes", "cores")
    )
    if threads > 1.5 * processes:
        fix = (
            "Give each worker one thread: set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, call "
            "cv2.setNumThreads(0), and start no thread pool in the dataset."
        )
    else:
        each = max(1, round(cores) // len(costs.loader.ranks))
        fix = (
            f"Ask for more cores (see taskset, --cpus-per-task or the container's quota), or lower "
            f'num_workers from {costs.workers} to {each}. stoker\'s num_workers="auto" counts them.'
        )
    return finding(
        "oversubscribed",
        costs.loader.info["place"],
        cost,
        f"While the loop waits, {counted(threads, 'thread')} in {counted(processes, 'process')} are "
        f"ready to run on {counted(cores, 'core')}. A sample computes for {duration(costs.compute)} "
        f"and waits {duration(costs.queued)} for a core.{_lines(costs)}",
        fix,
        share_of_run=cost,
        busy_threads=threads,
        busy_processes=processes,
        cores=cores,
        workers=costs.workers,
        lines=costs.hottest("running"),
    )


def slow_start(costs: Costs, seconds: float) -> Finding:
    info, loop, phases = costs.loader.info, costs.share.loop, costs.start_phases()
    heaviest = costs.loader.notes.get("heaviest", {}).get("attributes", [])
    named = [
        f"{path} ({format_bytes(size)})" for path, size in heaviest if size >= heaviest[0][1] / 10
    ]
    listed = ", ".join(
        f"{_PHASE_NAMES[name]} {duration(part)}"
        for name, part in phases.items()
        if part >= 0.001 and (name != "shutdown" or part > 0.05)
    )
    message = f"Starting an epoch takes {duration(sum(phases.values()))}: {listed}."
    if phases["sending_dataset"] and named:
        message += f" Heaviest to send: {', '.join(named)}."
    largest = max(phases, key=phases.__getitem__)
    keep = "Set persistent_workers=True, so that workers start once. " * (
        bool(costs.workers) and not info["persistent"]
    )
    if largest == "imports":
        fix = (
            f"{keep}Under {info['start_method']} each worker imports torch and the script again: pass "
            'multiprocessing_context="fork" where that is safe, or use stoker.DataLoader, which imports once.'
        )
    elif largest == "sending_dataset":
        fix = f"{keep}Keep large data in a mapped file or in stoker.Records, not in the pickled dataset."
    elif largest == "first_batch":
        fix = (
            f"{keep}Do one-time work once, not in worker_init_fn or the first sample. If a batch is "
            "just large, use smaller ones, or stoker.DataLoader, which splits it among workers."
        )
    else:
        fix = f"{keep}Fewer workers start and stop sooner, and so do those of a smaller parent."
    return finding(
        "slow-start",
        info["place"],
        seconds / costs.seconds,
        message,
        fix,
        share_of_run=seconds / costs.seconds,
        epochs=int(costs.epochs),
        start_method=info["start_method"],
        **{f"{name}_seconds": part for name, part in phases.items()},
        pickled_bytes=loop["pickled_bytes"] / max(1, loop["pickled"]),
        heaviest_attributes=[{"path": path, "bytes": size} for path, size in heaviest],
    )
