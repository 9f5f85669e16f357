"""The first thing a report says: how much of each step is spent waiting for data."""

from typing import Any

from stoker._doctor.findings.finding import Finding, counted, duration, own_line, rounded, short
from stoker._doctor.run import Run

ENOUGH_SECONDS = 4.75  # Five seconds of loading, less the step that follows the last batch.

_ENDINGS = {
    "interrupted": "The run was interrupted.",
    "time": "The run was stopped at the time limit.",
    "hung": "The run hung, and was stopped.",
    "memory": "The run was stopped because memory was running out.",
}


def has_enough_evidence(run: Run) -> bool:
    return any(rank.seconds >= ENOUGH_SECONDS for rank in run.ranks.values())


def verdict(run: Run, causes: list[Finding]) -> dict[str, Any]:
    ranks = {number: rank for number, rank in sorted(run.ranks.items()) if rank.seconds}
    seconds = max((rank.seconds for rank in ranks.values()), default=0.0)
    shares = [share for loader in run.loaders.values() for share in loader.ranks.values()]
    batches = run.batches
    waits = {number: rank.loop["wait"] / rank.seconds for number, rank in ranks.items()}
    enough = has_enough_evidence(run) and batches > 0
    wait_share = speedup = idle = None
    if not run.loaders:
        text = _no_loader(run)
    elif not batches:
        text = f"No batch was delivered.{_still_starting(run, seconds)}"
    elif not enough:
        text = (
            f"There is not enough evidence about speed: {duration(seconds)} of loading, and it "
            "takes 5 s."
        )
    elif not run.has_step:
        samples = sum(share.fetch["samples"] for share in shares)
        text = (
            f"With no training step the loader delivers {counted(samples / seconds, 'sample')} a "
            f"second. A step shorter than {duration(seconds / batches)} will wait for it."
        )
    else:
        # A rank that left early says little about the job.
        worst = max(
            (one for one in waits if ranks[one].seconds > seconds / 2), key=waits.__getitem__
        )
        wait_share = waits[worst]
        idle = ranks[worst].device_idle_share
        speedup = 1 / max(1 - wait_share * (1 if idle is None else idle), 0.001)
        who = f"Rank {worst}, which waits most," if len(ranks) > 1 else "The loop"
        if ranks[worst].loop["background"] > ranks[worst].loop["wait"] / 2:
            who, speedup = "A background thread reads the loader, and", None
        text = f"{who} waits for data for {wait_share:.0%} of each step"
        if idle is not None:
            text += f", and its GPU is idle for {idle:.0%} of that time"
        text += f". {_gain(speedup, is_bound=idle is None)}"
    return rounded(
        {
            "text": text,
            "enough_evidence": enough,
            "wait_share": wait_share,
            "speedup": speedup,
            "device_idle_share": idle,
            "causes": [
                {"code": one.code, "file": one.file, "line": one.line, "share_of_run": one.cost}
                for one in (causes if enough else ())
                if one.cost >= 0.005
            ],
            "seconds": seconds,
            "batches": batches,
            "ranks": [{"rank": number, "wait_share": wait} for number, wait in waits.items()],
            "ending": run.ending,
            "exit_status": run.status,
            "notes": _notes(run),
        }
    )


def _still_starting(run: Run, seconds: float) -> str:
    """A spawned worker reports only once it has done its imports."""
    for loader in run.loaders.values() if run.ending in ("time", "interrupted") else ():
        method = loader.info["start_method"]
        is_unborn = loader.info["workers"] > loader.phases["workers"]
        if is_unborn and "engine" not in loader.notes and method != "fork":
            return (
                f" After {duration(seconds)} the workers were still starting: under {method} each "
                "imports torch and the script again. With stoker run, that is done once."
            )
    return ""


def _gain(speedup: float | None, is_bound: bool) -> str:
    """Unless it was measured, work that the step has queued on a device may hide the wait."""
    if speedup is None:
        return "The loop itself may wait less."
    if speedup > 50:
        return "It does little else, so loading alone sets its speed."
    bound = "at most " * is_bound
    return f"A perfect loader would make it {bound}{speedup:.{2 if speedup < 2 else 1}f}x as fast."


def _no_loader(run: Run) -> str:
    if run.ending in ("time", "interrupted") and run.runs_python:
        return "The script was stopped before it iterated over any DataLoader."
    if run.built_loader:
        return "A DataLoader was built but never iterated, so there is no loader to report on."
    return (
        "The script built no DataLoader, so there is no loader to report on. Only Python "
        "processes on this host that keep PYTHONPATH (no -I, -E or -S) are followed."
    )


def _notes(run: Run) -> list[str]:
    notes = [_ENDINGS[run.ending]] if run.ending in _ENDINGS else []
    if run.ending == "failed":
        raised = [
            loader.notes["raised"] for loader in run.loaders.values() if "raised" in loader.notes
        ]
        cause = next((one["text"] for one in (*raised[-1:], run.crash) if one), None)
        what = (
            f"The script failed with exit status {run.status}" if run.status else "Loading failed"
        )
        killed = " (killed, perhaps for lack of memory)" if run.status == 137 else ""
        notes.append(f"{what}{killed}{f': {cause}' if cause else '.'}")
    outside = [
        f"{f'rank {number} ' * (len(run.ranks) > 1)}at {short(line[0])}"
        for number, rank in sorted(run.ranks.items())
        if (line := own_line(rank.stack_outside))
    ]
    if outside:
        notes.append(f"It had stopped asking for batches, and was {', '.join(outside[:8])}.")
        if len(run.ranks) > 1 and run.ending == "hung":
            notes.append("Ranks that get unequal numbers of batches hang like this.")
    return notes + [f"A measurement failed, and is left out: {text}" for text in run.troubles]
