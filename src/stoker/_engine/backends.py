"""Making an engine on the back end that the settings ask for."""

from collections.abc import Callable, Sequence
from typing import Any

from stoker._engine.budget import budget_for
from stoker._engine.engine import Engine
from stoker._engine.ledger import Ledger
from stoker._engine.local.pool import LocalPool, Warmth, Way, way_for
from stoker._engine.messages import Job
from stoker._engine.pool import Pool
from stoker._engine.settings import Settings
from stoker._probes.handles import fragile_handles
from stoker._probes.host import parse_bytes
from stoker._transport.platform import current_platform

# Further back ends by name. The front registers them, since the engine imports none.
pool_makers: dict[str, Callable[[Sequence[Job], int, dict[str, Any]], Pool]] = {}


def make_engine(members: Sequence[Settings], ledger: Ledger) -> Engine:
    """One pool and one budget for all the members. `ledger` keeps what outlives the epoch."""
    jobs, first = [settings.job for settings in members], members[0]
    size = max(job.workers for job in jobs)
    limits = [parse_bytes(settings.memory) for settings in members if settings.memory != "auto"]
    budget = budget_for(min(limits, default="auto"))
    pool: Pool
    if first.backend != "local":
        pool = pool_makers[first.backend](jobs, size, ledger.warmth)
        return Engine(pool, budget)
    platform = current_platform()
    warmth = ledger.warmth.get(platform.name) or Warmth(platform)
    ledger.warmth[platform.name] = warmth
    context = next((settings.context for settings in members if settings.context), None)
    if way_for(context, warmth) is Way.FORK:
        for job in jobs:
            if job.worker_init_fn is None or not _may_reopen(job.worker_init_fn):
                ledger.notices.once("handles", fragile_handles(job.roots()))
    return Engine(LocalPool(jobs, size, context, warmth), budget)


def _may_reopen(worker_init_fn: Any) -> bool:
    """The user's own function may well give each worker its own handle; a framework's does not."""
    module = getattr(getattr(worker_init_fn, "func", worker_init_fn), "__module__", "") or ""
    return not module.startswith(("lightning", "pytorch_lightning", "transformers"))
