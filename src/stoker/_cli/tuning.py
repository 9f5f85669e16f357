"""`stoker doctor --tune`: running the trials, and turning their outcome into commands."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from stoker._cli.trials import results_of
from stoker._doctor.findings.prescription import Flags, command_for
from stoker._doctor.run import Run
from stoker._launch.options import OPTIONS_VARIABLE, number_or_text
from stoker._util.errors import StokerError


def tune(command: Sequence[str], run: Run, prescribed: Flags) -> dict[str, Any] | None:
    """The flags that mend a leak or a hang are kept. Those for speed are found by trial."""
    kept = {f: v for f, v in prescribed.items() if f in ("--memory", "--even-ranks")}
    if "--workers" in prescribed and ("--memory" in kept or prescribed["--workers"] == "0"):
        kept["--workers"] = prescribed["--workers"]
    options = {flag[2:].replace("-", "_"): number_or_text(value) for flag, value in kept.items()}
    variables = {OPTIONS_VARIABLE: json.dumps(options | {"hangs": not run.batches})}
    print("stoker doctor: running the script again, to try settings.", file=sys.stderr, flush=True)
    try:
        result, *_ = results_of(command, "tune", variables)
    except StokerError as error:
        run.troubles[f"--tune: {error}"] = None
        return None

    def outcome(settings: dict[str, Any], rate: float) -> dict[str, Any]:
        flags = kept | _flags(settings)
        return {"command": command_for(run, flags), "flags": flags, "samples_per_second": rate}

    if not result["best"][1]:
        run.troubles["--tune: the loader gave no batch under any setting"] = None
        return None
    return outcome(*result["best"]) | {
        "own_samples_per_second": result["own"],
        "with_threads": result["with_threads"] and outcome(*result["with_threads"]),
        "trials": [outcome(*trial) for trial in result["trials"] if trial[0] is not None],
    }


def _flags(settings: dict[str, Any]) -> Flags:
    flags = {f"--{name}": str(value) for name, value in settings.items() if name != "speedups"}
    return flags | ({"--no-speedups": ""} if "speedups" in settings else {})
