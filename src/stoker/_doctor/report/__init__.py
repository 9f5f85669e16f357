"""The doctor's result, as an object, as JSON, as text and as a page."""

from typing import Any

from stoker._doctor.findings import diagnose
from stoker._doctor.findings.account import causes_of_waiting
from stoker._doctor.findings.costs import worst_costs
from stoker._doctor.findings.finding import rounded
from stoker._doctor.findings.prescription import prescribe
from stoker._doctor.findings.verdict import verdict
from stoker._doctor.report import page, text
from stoker._doctor.run import Loader, Run

_VERSION = 1
_DESCRIBED = ("dataset", "length", "workers", "batch_size", "start_method", "persistent")


class Report:
    """What the doctor found. Printing it gives the text; a notebook shows the page."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.verdict = verdict(run, causes_of_waiting(run))
        self.loaders = [_summary(run, loader) for loader in run.loaders.values()]
        self.findings = diagnose(run)
        self.prescription = prescribe(run, self.findings)
        self._tuning: dict[str, Any] | None = None

    def __repr__(self) -> str:
        return text.render(self._as_json())

    def _repr_html_(self) -> str:
        return page.render(self._as_json(), self._run, whole_document=False)

    def _as_json(self) -> dict[str, Any]:
        names = ("code", "message", "file", "line", "evidence", "fix")
        return {
            "version": _VERSION,
            "verdict": self.verdict,
            "prescription": self.prescription,
            "tuning": self._tuning,
            "loaders": self.loaders,
            "findings": [{name: getattr(one, name) for name in names} for one in self.findings],
        }


def _summary(run: Run, loader: Loader) -> dict[str, Any]:
    shares, costs = loader.ranks.values(), worst_costs(run, loader)
    return rounded(
        {
            "file": loader.info["place"][0],
            "line": loader.info["place"][1],
            **{name: loader.info[name] for name in _DESCRIBED},
            "engine": "stoker" if "engine" in loader.notes else "stock",
            "ranks": len(shares),
            "epochs": int(max((share.loop["epochs"] for share in shares), default=0)),
            "batches": int(sum(share.loop["batches"] for share in shares)),
            "samples": int(sum(share.fetch["samples"] for share in shares)),
            "wait_seconds": costs.share.waited if costs else 0.0,
            "ms_per_sample": {
                name: seconds * 1000
                for name, seconds in (costs.per_sample() if costs else {}).items()
            },
            "start_seconds": costs.start_phases() if costs else {},
            "steps": [
                {"name": name, "share": share, "ms": share * (costs.load + costs.collate) * 1000}
                for costs in filter(None, [costs])
                for name, share in costs.steps().items()
            ],
            "speedups": costs.share.speedups if costs else {},
            "slow_paths": costs.share.slow_paths if costs else {},
            "lines": costs.hottest() if costs else [],
        }
    )
