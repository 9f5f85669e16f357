"""A few trial reads, which tell what dataset this is and whether it repeats its samples."""

import contextlib
import copy
import dataclasses
import random
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import Dataset

from stoker._datasets.fingerprint.attribute_watch import AttributeWatch
from stoker._datasets.fingerprint.draw_watch import DrawWatch, drawing
from stoker._datasets.fingerprint.sample_digest import sample_digest
from stoker._datasets.fingerprint.sources import Survey
from stoker._rng.generators import globals_preserved

# Both ends, and places between that follow no period which a dataset is likely to have.
# The first is read twice, which makes eight reads.
_PLACES = (0.0, 0.146, 0.329, 0.472, 0.618, 0.854, 1.0)
_SMALL = 64
_MOST_COMPARED = 256


@dataclasses.dataclass
class ProbeResult:
    """The digests of the samples that were read, and what else the reads showed."""

    digests: dict[int, str] = dataclasses.field(default_factory=dict)
    randomness: str = ""  # completes "the dataset ..."; empty if none was seen
    # Generators that the dataset seeds itself before it draws, so that its samples repeat.
    self_seeded: frozenset[str] = frozenset()
    # Attributes that reading changes: counters, handles, memos.
    restless: frozenset[str] = frozenset()


def probe(
    dataset: Any, length: int, convert: Callable[[Any], Any], survey: Survey | None = None
) -> ProbeResult:
    """Digest a few of the first `length` samples, after `convert`, except those that raise."""
    indices = sorted({round(place * (length - 1)) for place in _PLACES}) if length else []
    source = _stand_in(dataset, {})
    generators, attributes, findings = DrawWatch(source), AttributeWatch(source), ProbeResult()

    def read(index: int) -> tuple[str | None, frozenset[str]]:
        before = generators.states()
        try:
            with survey.watching(index) if survey else contextlib.nullcontext():
                sample = source[index]
            moved = generators.moved_since(before)
            return sample_digest(convert(sample)), moved
        except Exception:  # The loader reports it when its turn comes.
            return None, frozenset()

    with globals_preserved():
        repeated = False
        for index in indices:
            digest, moved = read(index)
            if digest is None:
                continue
            again: str | None = digest
            if not repeated:
                again, moved_again = read(index)
                repeated, findings.self_seeded = True, moved - moved_again
            if moved - findings.self_seeded:
                findings.randomness = drawing(moved - findings.self_seeded)
            elif again not in (digest, None):
                findings.randomness = varying(index)
            if findings.randomness:
                break
            findings.digests[index] = digest
    findings.restless = attributes.changed()
    if survey:
        survey.settle(source)
    return findings


def still_gives(dataset: Any, digests: dict[int, str]) -> bool:
    """Whether the samples that were probed are as they were, except those that now raise."""
    source = _stand_in(dataset, {})
    for index, digest in digests.items():
        with contextlib.suppress(Exception):
            if sample_digest(source[index]) != digest:
                return False
    return True


def spread(length: int) -> list[int]:
    """Many more places than a probe has, for a store whose code cannot be compared."""
    return sorted(random.Random(length).sample(range(length), min(length, _MOST_COMPARED)))


def first_difference(
    dataset: Any,
    indices: Iterable[int],
    convert: Callable[[Any], Any],
    stored: Callable[[int], Any],
) -> int | None:
    """The first index whose sample, after `convert`, is not the stored one. Errors do not count."""
    source = _stand_in(dataset, {})
    with globals_preserved():
        for index in indices:
            with contextlib.suppress(Exception):
                if sample_digest(convert(source[index])) != sample_digest(stored(index)):
                    return index
    return None


def varying(index: int) -> str:
    return f"gave two different values for sample {index}, so it is random or has changed"


def _stand_in(value: Any, copies: dict[int, Any]) -> Any:
    """A shallow copy, so that handles opened on first use do not stay and cross a fork."""
    if id(value) in copies:
        return copies[id(value)]
    # The end of a copy would close what the original uses, and an array's copy is not shallow.
    if hasattr(type(value), "__del__") or hasattr(type(value), "__array__"):
        return value
    try:
        original, twin = vars(value), copy.copy(value)
        attributes = vars(twin)
    except Exception:
        return value
    if attributes is original:
        return value
    copies[id(value)] = twin
    for name, item in list(attributes.items()):
        if isinstance(item, Dataset) or (name == "dataset" and hasattr(item, "__getitem__")):
            attributes[name] = _stand_in(item, copies)
        elif type(item) is list and item and isinstance(item[0], Dataset):
            attributes[name] = [_stand_in(part, copies) for part in item]
        elif type(item) in (list, dict, set) and len(item) <= _SMALL:
            attributes[name] = item.copy()
    return twin
