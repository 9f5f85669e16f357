"""Checks of the arguments that `Mix`, `Stream` and `Buckets` take."""

import math
import numbers
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

PerSource = Sequence[Any] | Mapping[Any, Any]


def whole_number(what: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} must be a whole number, {least} or more, not {value!r}")
    if int(value) > most:
        raise ValueError(f"{what} must be at most {most:,}, not {value!r:.40}")
    return int(value)


def length_of(length: Any) -> int:
    return whole_number("length", length, most=sys.maxsize)  # `len()` can return no more.


def given_ranks(rank: Any, num_replicas: Any) -> tuple[int, int] | None:
    if rank is None and num_replicas is None:
        return None
    if num_replicas is None or (rank is None and num_replicas != 1):
        raise ValueError("give both rank and num_replicas, or neither")
    world = whole_number("num_replicas", num_replicas)
    if (own := 0 if rank is None else whole_number("rank", rank, least=0)) >= world:
        raise ValueError(f"rank must be below num_replicas={world}, not {own}")
    return own, world


def size_of(name: Any, source: Any) -> int:
    indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    if isinstance(source, IterableDataset):
        raise TypeError(f"source {name!r} is a stream, which a subclass of Mix cannot take")
    if isinstance(source, str | bytes) or not indexable:
        raise TypeError(
            f"source {name!r} ({type(source).__name__}) is not a map-style dataset, which needs "
            "__getitem__ and __len__, nor an IterableDataset"
        )
    if not len(source):
        raise ValueError(f"source {name!r} is empty")
    return len(source)


def batch_sizes_of(names: list[Any], batch_sizes: PerSource | None) -> list[int] | None:
    if batch_sizes is None:
        return None
    sizes = per_source(names, "batch_sizes", batch_sizes)
    return [
        whole_number(f"the batch size of source {name!r}", size, most=1 << 31)
        for name, size in sizes
    ]


def per_source(names: list[Any], argument: str, values: PerSource) -> list[tuple[Any, Any]]:
    if isinstance(values, Mapping):
        known = set(names)
        if unknown := [name for name in values if name not in known]:
            raise ValueError(f"{argument} has an entry for {unknown[0]!r}, which is no source")
        if missing := [name for name in names if name not in values]:
            raise ValueError(f"{argument} has no entry for source {missing[0]!r}")
        return [(name, values[name]) for name in names]
    if not isinstance(values, Iterable) or isinstance(values, str | set):
        raise TypeError(f"{argument} needs a list or dict with one entry per source")
    values = values.tolist() if hasattr(values, "tolist") else list(values)
    if len(values) != len(names):
        lacking = "".join(f": source {name!r} has none" for name in names[len(values) :][:1])
        raise ValueError(f"{argument} has {len(values)} entries for {len(names)} sources{lacking}")
    return list(zip(names, values, strict=True))


def shares_of(
    names: list[Any], sizes: Sequence[float], weights: PerSource | None, temperature: float | None
) -> Sequence[float]:
    if temperature is not None:
        if weights is not None:
            raise ValueError("give Mix either weights or a temperature, not both")
        if not (isinstance(temperature, numbers.Real) and temperature > 0):
            raise ValueError(f"temperature must be a number above 0, not {temperature!r}")
        largest = max(sizes)
        return [(size / largest) ** (1 / temperature) for size in sizes]
    if weights is None:
        return sizes
    shares = []
    for name, weight in per_source(names, "weights", weights):
        if getattr(weight, "ndim", None) == 0:
            weight = weight.item()
        if not isinstance(weight, numbers.Real) or weight < 0 or not weight <= sys.float_info.max:
            raise ValueError(
                f"the weight of source {name!r} must be a finite number, 0 or more, not {weight!r}"
            )
        shares.append(float(weight))
    if not any(shares):
        raise ValueError("every source has the weight 0")
    return shares
