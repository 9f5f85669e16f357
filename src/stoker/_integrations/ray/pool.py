"""The way in. This module alone can be imported without Ray."""

from collections.abc import Sequence
from typing import Any

from stoker._engine.messages import Job
from stoker._engine.pool import Pool
from stoker._errors import StokerError
from stoker._order.generators import globals_preserved


def make_pool(jobs: Sequence[Job], size: int, warmth: dict[str, Any]) -> Pool:
    with globals_preserved():  # Ray draws its ports from the user's `random`.
        try:
            import ray  # noqa: F401
        except ImportError as error:
            raise StokerError(
                f'backend="ray" needs Ray, which cannot be imported ({error}): pip install ray'
            ) from error
        from stoker._integrations.ray.actor_pool import ActorPool, Warmth
        from stoker._integrations.ray.session import connect

        connect()
        if "ray" not in warmth:
            warmth["ray"] = Warmth()
        return ActorPool(jobs, size, warmth["ray"])
