"""Collating a batch's samples, and finding the one at fault when that fails."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import default_collate

from stoker._protocol.messages import Skip, WorkerSpec
from stoker._worker import wrappers
from stoker._worker.failures import SampleError, find_odd_sample
from stoker._worker.misfits import Misfits


def collate(
    spec: WorkerSpec, misfits: Misfits | None, keys: Any, samples: Any, rows: Sequence[int] | None
) -> tuple[Any, list[Skip]]:
    """The batch, and the misfits left out of it. It is NotImplemented if no sample is left.

    `rows` are those of `samples`, where these can be told apart. A stream has no `keys`.
    """
    skips: list[Skip] = []
    while True:
        try:
            batch = spec.collate_fn(samples)
        except Exception as error:
            found = misfits.find(samples) if misfits and _can_name(keys, samples, rows) else {}
            if not found or not rows:
                raise collation_error(spec, error, keys, samples, rows) from None
        else:
            if misfits is not None and misfits.learning > 0 and type(samples) is list:
                misfits.learn(samples[0])
            return batch, skips
        skips += [Skip(rows[at], name_row(spec, keys, rows[at]), why) for at, why in found.items()]
        kept = [at for at in range(len(rows)) if at not in found]
        if not kept:
            return NotImplemented, skips
        samples, rows = [samples[at] for at in kept], [rows[at] for at in kept]


def _can_name(keys: Any, samples: Any, rows: Sequence[int] | None) -> bool:
    if not rows or type(samples) is not list:
        return False
    return keys is None or (hasattr(keys, "__len__") and rows[-1] < len(keys))


def name_row(spec: WorkerSpec, keys: Any, row: int) -> str:
    if keys is None:
        return f"item {row} of the batch"
    return wrappers.describe_sample(spec.dataset, keys[row] if spec.batched else keys)


def collation_error(
    spec: WorkerSpec, error: Exception, keys: Any, samples: Any, rows: Sequence[int] | None
) -> SampleError:
    what = "a batch of the stream" if keys is None else wrappers.describe_batch(keys)
    note, odd = f"It was raised while collating {what}.", None
    if spec.batched and rows and _can_name(keys, samples, rows):
        odd = find_odd_sample(samples, lambda at: name_row(spec, keys, rows[at]))
    # Under a custom collate, unlike samples are normal, and only a hint.
    if odd and rows and spec.collate_fn is default_collate:
        fix = "Change the sample, or pass a collate_fn that handles it."
        return SampleError(error, f"It was raised while collating. {odd[1]} {fix}")
    return SampleError(error, f"{note} {odd[1]}" if odd else note)
