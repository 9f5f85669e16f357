"""The findings that explain why one loader keeps the loop waiting."""

from stoker._doctor.agent.sample_steps import READING
from stoker._doctor.findings.costs import Costs
from stoker._doctor.findings.finding import Finding, counted, duration, finding, offer, short
from stoker._doctor.findings.remedies import GENERAL, remedy
from stoker._doctor.run import Run
from stoker._util.sizes import format_bytes

_CROWDED = 2.75  # Threads that want a core, for each core.
_LARGE_READ = 512_000
_SMALL_FILE = 100_000


def steady_cause(run: Run, costs: Costs, seconds: float) -> Finding:
    """Name the one cause of `seconds` of waiting, once an epoch is under way."""
    cost = seconds / costs.seconds
    if costs.sampling > seconds / 2:
        return _slow_sampler(costs, cost)
    if confined := _confined(costs, cost):
        return confined
    # While workers idle, what the loop waits for is its own unpickling of their batches.
    receiving = costs.workers_idle and costs.unpickling > 0.6 * seconds
    working = costs.compute + costs.transfer
    crowding = costs.loader.crowding
    too_many = crowding["looks"] >= 3 and crowding["threads"] > _CROWDED * crowding["cores"]
    # A thread that waits for its own pool looks like one that waits for storage.
    helped = costs.mean("helped") - costs.send
    pooled = helped > max(costs.compute / 3, costs.blocked / 10) and costs.queued > costs.compute
    if crowding["threads"] > _CROWDED * crowding["cores"] and (
        pooled or (too_many and crowding["threads"] > 2 * crowding["processes"])
    ):
        return _oversubscribed(costs, cost)
    # The wait for a core counts against storage only so far: other jobs may be the cause of it.
    crowded = min((working + costs.queued) / 2, (10 if pooled else 2) * working)
    if costs.blocked > max(costs.compute, costs.transfer, crowded) and not receiving:
        return _slow_storage(run, costs, cost)
    if too_many:
        return _oversubscribed(costs, cost)
    if receiving or costs.transfer > costs.load:
        return _slow_transfer(costs, cost)
    return _small_files(costs, cost) or _slow_transform(costs, cost)


def _confined(costs: Costs, cost: float) -> Finding | None:
    used = {core for cores in costs.share.worker_cores.values() for core in cores}
    cores = costs.loader.info["cores"]
    is_narrowed = 0 < len(used) < min(cores, len(costs.share.worker_cores))
    if not is_narrowed or costs.queued < costs.compute / 4:
        return None
    return finding(
        "workers-confined",
        costs.loader.info["init_place"] or costs.loader.info["place"],
        cost,
        f"{counted(costs.workers, 'worker')} may run on only {counted(len(used), 'core')} of the "
        f"job's {cores}, so a sample waits {duration(costs.queued)} for one. A library's hook on "
        "fork, OMP_PROC_BIND or worker_init_fn has narrowed their affinity.",
        "Call os.sched_setaffinity(0, cores) in worker_init_fn, with the job's cores."
        + offer(costs.loader, "gives each worker the job's cores back"),
        share_of_run=cost,
        worker_cores=len(used),
        cores=cores,
    )


def _small_files(costs: Costs, cost: float) -> Finding | None:
    files, read = costs.mean("files", "files_samples"), costs.mean("read_bytes")
    if files < 0.5 or read / files > _SMALL_FILE or costs.steps().get(READING, 0) < 0.5:
        return None
    return finding(
        "small-files",
        costs.place("running", phase="loading"),
        cost,
        f"Each sample opens {files:.3g} files of about {format_bytes(read / files)}. Opening and "
        f"parsing them is {costs.steps()[READING]:.0%} of its {duration(costs.compute)}: an "
        "overhead for each file, whatever its size.",
        "Put many samples in one file: stoker.pack(dataset, path), or stoker.cached(dataset).",
        share_of_run=cost,
        files_per_sample=files,
        bytes_per_file=read / files,
    )


def _who(costs: Costs) -> str:
    return "Workers" if costs.workers else "There are no workers, so the loop has to"


def _slow_storage(run: Run, costs: Costs, cost: float) -> Finding:
    files, read = costs.mean("files", "files_samples"), costs.mean("read_bytes")
    read = max(read, costs.mean("disk_bytes"))  # A mapped file is read with no call.
    size = read * (costs.loader.info["length"] or 0)
    limit = "bandwidth" if read / max(1, files) > _LARGE_READ else "latency"
    rate = read * costs.share.fetch["samples"] / costs.seconds
    message = (
        f"{_who(costs)} wait rather than compute: {duration(costs.blocked)} of waiting and "
        f"{duration(costs.compute)} of work for each sample, which opens {files:.3g} "
        f"file{'s' * (round(files, 2) != 1)} and reads {format_bytes(read)}. "
    )
    if limit == "bandwidth":
        message += f"The limit is bandwidth, at {format_bytes(rate)}/s."
        fix = "Copy the data to a faster local disk, or store it smaller (resized, compressed)."
    else:
        message += "The limit is latency"
        message += f", {duration(costs.blocked / files)} a file." if files >= 0.5 else "."
        fix = (
            "Overlap the waits, with more workers or stoker.DataLoader(threads=16). Better, read a "
            "few large files from a local disk: stoker.pack(dataset, path), or "
            "stoker.cached(dataset)."
        )
    if size > run.memory_limit:
        message += (
            f" The data, about {format_bytes(size)}, is larger than RAM and cannot stay cached."
        )
    return finding(
        "slow-storage",
        costs.place("waiting", "sleeping", phase="loading"),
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
        lines=costs.hottest("waiting", "sleeping", phase="loading"),
    )


def _lines(costs: Costs, phase: str = "") -> str:
    named = [
        f"{short((one['file'], one['line'])) if one['file'] else one['calls']} ({one['share']:.0%})"
        for one in costs.hottest("running", phase=phase, count=3)
        if one["share"] >= 0.05
    ]
    return f" Hottest: {', '.join(named)}." if named else ""


def _steps(costs: Costs) -> str:
    named = [f"{name} {share:.0%}" for name, share in costs.steps().items() if share >= 0.05]
    return f": {', '.join(named[:5])}" if len(named) > 1 else ""


def _slow_transform(costs: Costs, cost: float) -> Finding:
    cores = costs.loader.info["cores"] // len(costs.loader.ranks)
    fix = remedy(costs) or GENERAL
    if costs.workers < cores:
        fix += f" There are cores to spare: raise num_workers from {costs.workers} towards {cores}."
    return finding(
        "slow-transform",
        costs.place("running", phase="loading"),
        cost,
        f"{_who(costs)} compute for {duration(costs.compute)} a sample{_steps(costs)}."
        f"{_lines(costs, 'loading')}",
        fix,
        share_of_run=cost,
        compute_ms_per_sample=costs.compute * 1000,
        workers=costs.workers,
        cores=costs.loader.info["cores"],
        lines=costs.hottest("running", phase="loading"),
    )


def _slow_sampler(costs: Costs, cost: float) -> Finding:
    return finding(
        "slow-transform",
        costs.loader.info["sampler_place"] or costs.loader.info["place"],
        cost,
        f"The sampler, which runs in the loop, takes {duration(costs.sampler)} a sample.",
        "Compute the whole order at once when the epoch begins, or move the work to the dataset.",
        share_of_run=cost,
        sampler_ms_per_sample=costs.sampler * 1000,
    )


def _slow_transfer(costs: Costs, cost: float) -> Finding:
    info = costs.loader.info
    receive = max(
        costs.receive * costs.batch_size,
        costs.unpickling / costs.batches * costs.workers_idle,
    )
    parts = {
        "collating": costs.collate * costs.batch_size,
        "sending": costs.send * costs.batch_size,
        "receiving": receive,
        "freeing": costs.release * costs.batch_size,
        "pinning": costs.pin * costs.batch_size,
    }
    size, load = costs.share.batch_bytes, costs.load * costs.batch_size
    largest, place = max(parts, key=parts.__getitem__), info["place"]
    if largest == "collating" and info["collate_place"]:
        place = costs.place(phase="collating")
        fix = "Make collate_fn cheaper: fill one array a batch, and do per-sample work once, ahead."
    elif size < 1_000_000:
        workers = "num_workers=0, " if costs.workers else ""
        fix = (
            f"Each batch and tensor has a fixed cost, whatever its size. Use {workers}larger "
            "batches with fewer tensors and lists in them, or __getitems__ to slice a batch at "
            f"once.{offer(costs.loader, 'sends a batch as one message')}"
        )
    else:
        fix = "Send fewer bytes (uint8, converted on the device) as a few large tensors." + offer(
            costs.loader, "collates straight into shared memory that it reuses"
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
            f"num_workers from {costs.workers} to {each}."
        )
    return finding(
        "oversubscribed",
        costs.loader.info["place"],
        cost,
        f"While the loop waits, {counted(threads, 'thread')} in {counted(processes, 'process')} "
        f"are ready to run on {counted(cores, 'core')}. A sample computes for "
        f"{duration(costs.compute + costs.collate)} and waits {duration(costs.queued)} for a core."
        f"{_lines(costs)}",
        fix,
        share_of_run=cost,
        busy_threads=threads,
        busy_processes=processes,
        cores=cores,
        workers=costs.workers,
        lines=costs.hottest("running"),
    )
