"""A digest of a dataset's own code, which outlasts an upgrade of stoker, torch or Python."""

import sys
import types
from typing import Any, NamedTuple

from torch.utils.data import Dataset, Subset

from stoker._datasets.fingerprint.definitions import (
    describe_bytecode,
    digest_of,
    indices_digest,
    is_own,
    reachable,
)
from stoker._datasets.fingerprint.syntax import describe_source
from stoker._inspect.objects import package_of

_VERSION = "2"


class _Parts(NamedTuple):
    """The fields of a digest, which is stored with colons between them."""

    version: str
    choice: str  # the datasets' classes, and the indices of each Subset
    python: str
    bytecode: str
    source: str  # empty if some function has none


def code_digest(dataset: Any) -> str:
    """Return a text that changes with the dataset's code, but not with its comments or place."""
    choice, functions = set(), []
    for value in reachable(dataset):
        kind = type(value)
        if kind is types.FunctionType and is_own(value):
            functions.append(value)
        elif value is dataset or issubclass(kind, Dataset):
            if package_of(kind) != "stoker":
                choice.add(kind.__qualname__)
            if issubclass(kind, Subset):
                choice.add(indices_digest(value.indices))
            getter = getattr(kind, "__getitem__", None)  # It may come from an installed package.
            if type(getter) is types.FunctionType and package_of(getter) not in ("torch", "stoker"):
                functions.append(getter)
    sources = {describe_source(function.__code__) for function in functions}
    python = "{}.{}.{}-{}".format(*sys.version_info[:3], sys.flags.optimize)
    bytecode = digest_of({describe_bytecode(function.__code__) for function in functions})
    source = "" if "" in sources else digest_of(sources)
    return ":".join(_Parts(_VERSION, digest_of(choice), python, bytecode, source))


def is_same_code(stored: str, dataset: Any) -> bool | None:
    """Whether `stored` is the digest of this dataset's code, or None if that cannot be told."""
    now = _Parts(*code_digest(dataset).split(":"))
    parts = stored.split(":")
    if len(parts) != len(now) or parts[0] != _VERSION:
        return None  # The digest is of another format, so the samples must tell.
    then = _Parts(*parts)
    if then.choice != now.choice:
        return False
    if then.bytecode == now.bytecode or then.python == now.python:
        return then.bytecode == now.bytecode
    return then.source == now.source if then.source and now.source else None


def unproven(what: str, compared: int) -> str:
    return (
        f"{what} was made by another version of Python or stoker, or by other code, and stoker "
        f"cannot tell which. It is used, since all {compared:,} samples that were compared agree. "
        "Remove it if you have changed the dataset's code or its choice of samples."
    )
