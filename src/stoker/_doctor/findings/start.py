"""The finding about the start of an epoch."""

from stoker._doctor.findings.costs import Costs
from stoker._doctor.findings.finding import WORTH_A_FINDING, Finding, duration, finding, offer
from stoker._doctor.run import Run
from stoker._util.sizes import format_bytes

IF_STATELESS = "no sample depends on which worker loads it, or on what that one loaded before"
_NOTICEABLE = 0.25
_NOTICEABLE_ONCE = 0.9
_WORTH_BEFORE_THE_END = 0.5  # The rest of an epoch that was cut short would have diluted it.
_WORTH_BESIDE_SLOW_LOADING = 0.25  # Workers that crowd the cores also slow each other's forks.
_PHASE_NAMES = {
    "process_start": "process start",
    "imports": "imports",
    "sending_dataset": "sending the dataset",
    "sampler": "the sampler",
    "first_batch": "first batch",
    "shutdown": "shutdown",
}


def slow_start(run: Run, costs: Costs, seconds: float) -> Finding | None:
    """Report `seconds` of waiting at the starts of epochs, if they matter."""
    return start_finding(costs, seconds) if _matters(run, costs, seconds) else None


def start_finding(costs: Costs, seconds: float) -> Finding:
    info, loop, phases = costs.loader.info, costs.share.loop, costs.start_phases()
    largest = max(phases, key=phases.__getitem__)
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
    return finding(
        "slow-start",
        (info["sampler_place"] if largest == "sampler" else None) or info["place"],
        seconds / costs.seconds,
        message,
        _fix(costs, largest),
        largest=largest,
        share_of_run=seconds / costs.seconds,
        epochs=int(costs.epochs),
        start_method=info["start_method"],
        **{f"{name}_seconds": part for name, part in phases.items()},
        pickled_bytes=loop["pickled_bytes"] / max(1, loop["pickled"]),
        heaviest_attributes=[{"path": path, "bytes": size} for path, size in heaviest],
    )


def could_split(costs: Costs) -> bool:
    """Whether the first batch is slow for its size, and `stateless=True` would share it out."""
    if any(map(costs.loader.info.get, ("stream", "is_stateless", "init_place", "collate_place"))):
        return False
    is_large = 2 * costs.load * costs.batch_size > costs.start_phases()["first_batch"]
    return is_large and min(costs.workers, costs.batch_size) > 1


def _matters(run: Run, costs: Costs, seconds: float) -> bool:
    phases = costs.start_phases()
    worth, least = WORTH_A_FINDING, 0.0 if run.has_step else _NOTICEABLE
    forking = phases["process_start"] + phases["shutdown"]
    if costs.epochs == 1:
        least = _NOTICEABLE_ONCE
        if run.has_step and not costs.share.loop["completed"]:
            worth = _WORTH_BEFORE_THE_END
    mostly_forks = forking * costs.epochs > costs.setup / 2 and not phases["imports"]
    if mostly_forks and costs.waited - costs.setup > costs.seconds / 3:
        worth = max(worth, _WORTH_BESIDE_SLOW_LOADING)
    return seconds >= worth * costs.seconds and seconds / costs.epochs >= least


def _fix(costs: Costs, largest: str) -> str:
    loader = costs.loader
    if largest == "sampler":
        return (
            "The sampler works out the whole epoch's order before the first batch. Have it yield "
            f"as it goes.{offer(loader, 'shuffles millions of indices without making a list')}"
        )
    if largest == "imports":
        fix = (
            f"Under {loader.info['start_method']} a new process imports torch and the script "
            'again: pass multiprocessing_context="fork" where that is safe.'
            + offer(loader, "imports only once")
        )
    elif largest == "sending_dataset":
        fix = "Keep large data in a mapped file or in stoker.Records, not in the pickled dataset."
    elif largest == "first_batch":
        fix = (
            "Do one-time work once, not in worker_init_fn, the sampler or the first sample. If a "
            "batch is just large, use smaller ones."
        )
        if could_split(costs):
            fix += f" If {IF_STATELESS}, stoker.DataLoader(stateless=True) splits it among workers."
    else:
        fix = "Fewer workers start and stop sooner, and so do those of a smaller parent."
    if costs.workers and not loader.info["persistent"]:
        return f"Set persistent_workers=True, so that workers start once. {fix}"
    return fix
