"""Making an engine on the back end that the settings ask for."""

from collections.abc import Sequence

from stoker._backends.local.pool import LocalPool, PoolResources, StartMethod, start_method_for
from stoker._backends.ray.pool import make_pool as make_ray_pool
from stoker._engine import piles
from stoker._engine.budget import budget_for
from stoker._engine.engine import Engine
from stoker._engine.loader_state import LoaderState
from stoker._engine.settings import LoaderSettings
from stoker._inspect.handles import fragile_handles
from stoker._transport.platform import current_platform
from stoker._util.sizes import parse_bytes


def make_engine(members: Sequence[LoaderSettings], loader_state: LoaderState) -> Engine:
    """One pool and one budget for all the members. `loader_state` keeps what outlives the epoch."""
    specs, first = [settings.spec for settings in members], members[0]
    size = max(spec.workers for spec in specs)
    limits = [parse_bytes(settings.memory) for settings in members if settings.memory != "auto"]
    budget = budget_for(min(limits, default="auto"))
    if first.options.backend == "ray":
        return Engine(make_ray_pool(specs, size, loader_state.resources), budget)
    platform = current_platform()
    resources = loader_state.resources.get(platform.name) or PoolResources(platform)
    loader_state.resources[platform.name] = resources
    context = next((settings.context for settings in members if settings.context), None)
    if start_method_for(context, resources) is StartMethod.FORK:
        for spec in specs:
            if not spec.has_users_init():  # That may well give each worker its own handle.
                loader_state.notices.once("handles", fragile_handles(spec.roots()))
    engine = Engine(LocalPool(specs, size, context, resources), budget)
    if first.persistent:
        piles.add(engine, loader_state)
    return engine
