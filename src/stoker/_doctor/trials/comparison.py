"""A batch as digests of its fields and rows, and the first place where two such batches differ."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_128_hexdigest

from stoker._datasets.arrays import is_dense, is_simple, raw_bytes
from stoker._datasets.fingerprint.sample_digest import sample_digest
from stoker._inspect.objects import attributes, is_library
from stoker._inspect.unpicklable import item_path

_DEEPEST = 12


class FieldDigest(NamedTuple):
    """A leaf or a container of a batch."""

    form: str  # Its type, and any dtype and shape.
    rows: list[str]


def digest_batch(batch: Any) -> dict[str, FieldDigest]:
    return dict(_fields("batch", batch, _DEEPEST))


def _fields(path: str, value: Any, depth: int) -> Iterator[tuple[str, FieldDigest]]:
    form, parts = type(value).__name__, {}
    is_tensor = isinstance(value, torch.Tensor) and is_dense(value)
    if is_tensor or (isinstance(value, np.ndarray) and is_simple(value)):
        data, count = raw_bytes(value), len(value) if value.ndim else 1
        step = len(data) // max(1, count)
        rows = [xxh3_128_hexdigest(data[row * step : (row + 1) * step]) for row in range(count)]
        yield path, FieldDigest(f"{form} of {value.dtype}, shape {tuple(value.shape)}", rows)
        return
    if isinstance(value, Mapping):
        parts = {item_path(path, key): item for key, item in value.items()}
    elif isinstance(value, list | tuple):
        if all(isinstance(item, str | bytes | int | float) for item in value):
            yield path, FieldDigest(f"{form} of {len(value)}", list(map(sample_digest, value)))
            return
        form, parts = f"{form} of {len(value)}", {f"{path}[{n}]": v for n, v in enumerate(value)}
    elif not is_library(type(value).__module__):
        parts = {f"{path}.{name}": item for name, item in attributes(value).items()}
    yield path, FieldDigest(form, [] if parts and depth else [sample_digest(value)])
    for inner, item in parts.items() if depth else ():
        yield from _fields(inner, item, depth - 1)


def repeating_fields(
    one: list[dict[str, FieldDigest]], other: list[dict[str, FieldDigest]]
) -> set[str]:
    """The fields that are the same in every batch of two runs."""
    pairs = list(itertools.zip_longest(one, other, fillvalue=dict[str, FieldDigest]()))
    return {path for path in one[0] if all(a.get(path) == b.get(path) for a, b in pairs)}


def first_difference(
    theirs: list[dict[str, FieldDigest]], ours: list[dict[str, FieldDigest]]
) -> str | None:
    """Such as `batch 3, sample 7, field batch["image"]`. Both are counted from 0."""
    for number, (one, other) in enumerate(zip(theirs, ours, strict=False)):
        found: list[tuple[int, str]] = []
        for path in {**one, **other}:
            first, second = (side.get(path, FieldDigest("missing", [])) for side in (one, other))
            if first.form != second.form:
                return f"batch {number}, field {path}: {first.form} against {second.form}"
            pairs = enumerate(zip(first.rows, second.rows, strict=True))
            found += [(row, path) for row, (a, b) in pairs if a != b][:1]
        if found:
            row, path = min(found, key=lambda pair: pair[0])
            return f"batch {number}, sample {row}, field {path}"
    if len(theirs) != len(ours):
        return f"batch {min(len(theirs), len(ours))}, where only one of them has ended"
    return None
