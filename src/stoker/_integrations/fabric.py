"""Gives Lightning Fabric's data-parallel ranks to stoker's streams and samplers."""

from collections.abc import Callable
from typing import Any

from stoker._util.patching import wrap


def adapt(module: Any) -> None:
    if hasattr(fabric := module.Fabric, "_setup_dataloader"):
        wrap(fabric, "_setup_dataloader", _set_up)


def _set_up(
    set_up: Callable[..., Any],
    fabric: Any,
    dataloader: Any,
    use_distributed_sampler: bool = True,
    *arguments: Any,
    **named: Any,
) -> Any:
    from stoker._engine.turns.shares import tell_ranks
    from stoker._sampling.buckets import Buckets

    ranks = getattr(fabric.strategy, "distributed_sampler_kwargs", None)
    if ranks and ranks["num_replicas"] < fabric.world_size:
        tell_ranks(dataloader, ranks["rank"], ranks["num_replicas"])
    use_distributed_sampler &= not isinstance(getattr(dataloader, "batch_sampler", None), Buckets)
    return set_up(fabric, dataloader, use_distributed_sampler, *arguments, **named)
