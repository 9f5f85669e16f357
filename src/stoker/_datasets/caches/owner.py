"""Whose a stored cache is: which dataset made it."""

from typing import Any

import numpy as np

from stoker._datasets.caches import entry
from stoker._datasets.caches.store import Store
from stoker._datasets.fingerprint.code_digest import is_same_code, unproven
from stoker._datasets.fingerprint.probe import first_difference, spread
from stoker._datasets.fingerprint.sources import SourceChanges
from stoker._util.errors import warn

_OTHER_CODE = "its code, or its choice of samples, was different"


def other_dataset(
    store: Store, label: dict[str, Any], dataset: Any, folder: str, changes: SourceChanges
) -> str:
    """How the store's dataset differed from this one, beyond the samples that `changes` lists."""
    stored = store.label
    if stored["length"] != label["length"]:
        return f"its length was {stored['length']:,}, not {label['length']:,}"
    same_code = stored["code"] == label["code"] or is_same_code(stored["code"], dataset)
    if same_code is False:
        return _OTHER_CODE
    stale = set(changes.indices or ())
    for key, digest in label["samples"].items():
        if int(key) in stale:
            continue
        # The digest of an object such as a Path can change with Python, so the entry decides.
        if stored["samples"].get(key, digest) != digest and (
            not store.get([int(key)]) or _first_changed(store, dataset, [int(key)]) is not None
        ):
            return f"sample {key} was different" + (changes.reason and f", and {changes.reason}")
    if changes.reason and not stale:
        return changes.reason
    if same_code is None:
        filled = np.setdiff1d(store.filled(), list(stale))
        compared = [int(filled[at]) for at in spread(len(filled))]
        if _first_changed(store, dataset, compared) is not None:
            return _OTHER_CODE
        if len(compared) < len(filled):
            warn(unproven(f"The cache in {folder}", len(compared)))
    if label["length"] and not stored["samples"].keys() & label["samples"].keys():
        warn(
            f"The cache in {folder} is trusted on length and code alone: the dataset raised an "
            "error for each sample that was to be compared."
        )
    return ""


def _first_changed(store: Store, dataset: Any, indices: list[int]) -> int | None:
    def stored(index: int) -> Any:
        return entry.decode((store.get([index]) or [])[0])

    return first_difference(dataset, indices, lambda one: entry.decode(entry.encode(one)), stored)
