"""The digest of a dataset's code as stoker 0.1.0 made it, by which its stores are recognised."""

import functools
import types
from typing import Any

from torch.utils.data import Dataset, Subset

from stoker._datasets.fingerprint.definitions import (
    describe_bytecode,
    digest_of,
    indices_digest,
    is_own,
    reachable,
)
from stoker._inspect.objects import package_of

# It took in the bytecode of each of these classes' `__getitem__`. This is compiled, never run.
_GETTERS = """
import pickle
import numpy as np

def Cached(self, key):
    sample = self._sample(key)
    return sample if self._transform is None else self._transform(sample)

def Mix(self, index):
    if type(index) is not tuple:
        index = self._locate(index, 0, False)
        self._note_read_by_index()
    source, inner = index
    sample = self._sources[source][inner]
    return (sample, source) if self._with_source else sample

def Packed(self, index):
    index = position(index, self._length)
    shards = self._shards()
    shard, row = shards.locate(index)
    try:
        sample = shards.schema.root.sample(shard.cells, row)
    except _NONSENSE as error:
        raise StokerError(f'{shard.where} is corrupt: row {row}: {error!r}') from error
    return sample if self._transform is None else self._transform(sample)

def Records(self, index):
    if isinstance(index, slice):
        return [self[i] for i in range(*index.indices(self._length))]
    view = self._block.view
    start, stop = _BOUNDS.unpack_from(view, self._bounds_at + 8 * position(index, self._length))
    if self._definitions:
        return Unpickler(view[start:stop], self._definitions).load()
    return pickle.loads(view[start:stop])

def Windows(self, index):
    index = position(index, self._count)
    windows, rows, ends, shifts = self._views or self._look()
    start = index * self._stride
    if self._groups > 1:
        start += int(shifts[ends.searchsorted(index, 'right')])
    tensor = array_type('tensor', self._dtype).tensor
    window = tensor(windows[start].copy())
    if self._target is None:
        return window
    return (window, tensor(np.array(rows[start + self._span - 1, self._target])))
"""


def first_digest(dataset: Any) -> str:
    prints = {type(dataset).__qualname__}
    for value in reachable(dataset):
        if isinstance(value, types.FunctionType) and is_own(value):
            prints.add(describe_bytecode(value.__code__))
        elif isinstance(value, Subset):
            prints.add(indices_digest(value.indices))
        elif isinstance(value, Dataset):
            getter = type(value).__getitem__
            code = getattr(getter, "__code__", None)
            if package_of(getter) == "stoker":
                code = _getters().get(getter.__qualname__.partition(".")[0], code)
            prints.add(describe_bytecode(code))
    return digest_of(prints)


@functools.cache
def _getters() -> dict[str, types.CodeType]:
    constants = compile(_GETTERS, "", "exec").co_consts
    return {code.co_name: code for code in constants if isinstance(code, types.CodeType)}
