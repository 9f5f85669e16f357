"""The way in. This module alone can be imported without Ray."""

from collections.abc import Sequence
from typing import Any

from stoker._backends.pool import Pool
from stoker._protocol.messages import WorkerSpec
from stoker._rng.generators import globals_preserved
from stoker._util.errors import StokerError


def make_pool(specs: Sequence[WorkerSpec], size: int, resources: dict[str, Any]) -> Pool:
    with globals_preserved():  # Ray draws its ports from the user's `random`.
        try:
            import ray  # noqa: F401
        except ImportError as error:
            raise StokerError(
                f'backend="ray" needs Ray, which cannot be imported ({error}): pip install ray'
            ) from error
        from stoker._backends.ray.actor_pool import ActorPool, ActorResources
        from stoker._backends.ray.session import connect

        connect()
        if "ray" not in resources:
            resources["ray"] = ActorResources()
        return ActorPool(specs, size, resources["ray"])
