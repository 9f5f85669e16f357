"""How an epoch's work is divided among the workers, which is chosen once, from the settings."""

import enum

from torch.utils.data import default_collate

from stoker._engine.epoch import Epoch
from stoker._engine.prefetch import PrefetchConfig
from stoker._engine.settings import LoaderSettings
from stoker._system.host import ranks_on_host, usable_cores
from stoker._worker import wrappers


class Division(enum.IntEnum):
    """Each allows all that the one before it does."""

    # Worker k mod W loads batch k, exactly as far ahead as torch's would. What a persistent worker
    # loads for a loop that breaks off can show in its next epoch.
    AS_TORCH = 0
    BY_NUMBER = 1  # It may load less far ahead, or further.
    SPLIT = 2  # Workers may share a batch, by the positions of its rows.
    MOVING = 3  # An idle worker may take over from a slow one.


def division_of(settings: LoaderSettings) -> Division:
    spec = settings.spec
    if spec.is_stateless and not spec.draws_as_torch:
        may_move = spec.workers > 1 and settings.treats_processes_alike()
        return Division.MOVING if may_move else Division.SPLIT
    # With `threads`, the user has said that the order of loading does not matter.
    order_matters = spec.draws_as_torch or spec.is_stream or spec.threads == 1
    return Division.AS_TORCH if settings.persistent and order_matters else Division.BY_NUMBER


def prefetch_config(
    epoch: Epoch, division: Division, shares_memory: bool, is_staged: bool
) -> PrefetchConfig:
    settings, spec, order = epoch.settings, epoch.spec, epoch.order
    by_sample = spec.batched and not wrappers.fetches_whole_batches(spec.dataset)
    is_free = order is not None and division > Division.AS_TORCH
    # A probe loads one sample alone, which would keep a worker's threads waiting.
    probes = is_free and by_sample and spec.threads == 1
    in_place = probes and spec.collate_fn is default_collate and shares_memory
    # Reading a sampler further ahead must not show in any generator's draws.
    is_unseen = (
        order is not None and order.predictable and not (order.generator or settings.generator)
    )
    return PrefetchConfig(
        spec.workers,
        settings.prefetch,
        probes=probes,
        in_place=in_place,
        splits=in_place and division >= Division.SPLIT,
        counts_held=not (settings.prefetch_chosen or is_staged),
        adapts=is_free and is_unseen and settings.in_order and not settings.prefetch_chosen,
        threads=spec.threads,
        by_sample=by_sample,
        cores=max(1, usable_cores() // ranks_on_host()) if shares_memory else None,
    )
