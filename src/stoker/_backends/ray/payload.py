"""The jobs as one object for Ray's object store."""

from collections import ChainMap
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NamedTuple

import cloudpickle
import numpy as np
import ray
import torch
from ray.actor import ActorHandle
from torch.utils.data import Dataset

from stoker._backends.local.payload import _Pickler, _storage_from, explain_refusal, unpickle
from stoker._backends.ray.paths import Place, places_of
from stoker._protocol.messages import WorkerSpec
from stoker._transport.serialization import INLINE_BYTES, left_out, storage_bytes
from stoker._util.errors import StokerError
from stoker._util.protocols import TravelsOtherwise, offers
from stoker._util.torch_private import collate_map, custom_collate_types

_MOST_DATASETS_SEARCHED = 64
_FOR_CHILDREN = ForkingPickler._extra_reducers  # type: ignore[attr-defined]

# The pickle and its large buffers, which of those are writable, and what Ray must pickle itself.
# Plain types, since an actor opens this before it has imported anything.
Shipment = tuple[list[np.ndarray], list[bool], list[Any]]


class _ClusterPickler(_Pickler):
    """As for a spawned worker, less all that holds on one host only."""

    dispatch_table: ClassVar[Any] = ChainMap(
        {torch.TypedStorage: _FOR_CHILDREN[torch.TypedStorage]},
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(self) -> None:
        super().__init__(None)
        self.handles: list[Any] = []
        self.places: dict[str, Place] = {}
        self.reads_s3 = False
        self._searched = 0

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            if value.is_shared() and value.nbytes() <= INLINE_BYTES:
                self.shared.append(value)
            return _storage_from, (storage_bytes(value).numpy(),)
        if offers(value, TravelsOtherwise):
            self.reads_s3 |= getattr(value, "url", "").startswith("s3")
            return value._stoker_reduce_for_cluster()
        if issubclass(kind, ray.ObjectRef | ActorHandle):
            self.handles.append(value)
            return left_out, (len(self.handles) - 1,)
        if kind is Connection:  # It would pickle as a bare descriptor number.
            raise TypeError("a pipe does not reach another host")
        if issubclass(kind, Dataset) and self._searched < _MOST_DATASETS_SEARCHED:
            self._searched += 1
            self.places.update((place.path, place) for place in places_of(value))
        return super().reducer_override(value)


class Refresh(NamedTuple):
    """The small shared tensors as they are now; `set_epoch` reaches persistent workers so."""

    values: list[torch.Tensor]

    def apply(self, storages: list[torch.UntypedStorage]) -> None:
        for storage, value in zip(storages, self.values, strict=True):
            storage_bytes(storage).copy_(value)


class ClusterPayload:
    """The workers' specs, pickled into Ray's object store."""

    def __init__(self, specs: Sequence[WorkerSpec]) -> None:
        pickler = _ClusterPickler()
        rules = {kind: collate_map[kind] for kind in custom_collate_types()}
        try:
            # The last two are filled as the others are pickled.
            buffers = pickler.pieces((list(specs), rules, pickler.shared, pickler.places))
        except Exception as error:
            advice = "What workers on several nodes share belongs in a Ray actor."
            raise explain_refusal(
                specs, lambda part: _ClusterPickler().dump(part), error, "a worker on Ray", advice
            ) from error
        pieces = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        self.nbytes = sum(piece.nbytes for piece in pieces)
        self.reads_s3 = pickler.reads_s3
        self._shared = pickler.shared
        writable = [False, *(piece.flags.writeable for piece in pieces[1:])]
        try:
            self.ref = ray.put((pieces, writable, pickler.handles))
        except ray.exceptions.RayError as error:
            raise StokerError(
                f"the dataset, of {self.nbytes:,} bytes, cannot be put in Ray's object store: "
                f"{error}"
            ) from error

    def refresh(self) -> Refresh | None:
        return Refresh([storage_bytes(one) for one in self._shared]) if self._shared else None


def load(shipment: Shipment) -> Any:
    """The specs, the rules of the default collate, the small shared storages, and places by path.

    What the dataset can write to is copied. The rest stays in the store, once a node.
    """
    pieces, writable, handles = shipment
    own = [one.copy() if copied else one for one, copied in zip(pieces, writable, strict=True)]
    return unpickle(own, handles)


def explain_failure(error: Exception, place: str, story: str) -> str:
    advice = ""
    if isinstance(error, ImportError):
        advice = (
            " Install the module on every node, or send your code along with "
            'ray.init(runtime_env={"working_dir": "."}).'
        )
    elif isinstance(error, FileNotFoundError):
        advice = f" That node cannot see {error.filename or 'a file that the dataset opens'}."
    return f"The dataset could not be unpickled on Ray {place}.{advice}\n{story}"
