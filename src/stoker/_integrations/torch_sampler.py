"""Notes a call of `DistributedSampler.set_epoch`, which leaves no trace if the epoch is 0.

torch is still being imported when this runs.
"""

from collections.abc import Callable
from typing import Any

from stoker._util.patching import wrap


def adapt(module: Any) -> None:
    wrap(module.DistributedSampler, "set_epoch", _note)


def _note(set_epoch: Callable[..., None], sampler: Any, *arguments: Any, **named: Any) -> None:
    vars(sampler)["_stoker_moved_to"] = None  # `samplers.is_untold` reads it.
    return set_epoch(sampler, *arguments, **named)
