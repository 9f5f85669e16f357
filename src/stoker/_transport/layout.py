"""The layout of a nested sample, as the default collate sees it."""

import copy
import functools
import struct
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker._transport.serialization import DTYPE_NAMES, is_dense
from stoker._util.torch_private import custom_collate_types, is_plain_subclass

SCALARS = frozenset({int, float, bool, str, bytes})
# A Python number's format in `struct`, and the dtype that the default collate gives it.
NUMBERS = {int: ("q", "torch.int64"), float: ("d", "torch.float64"), bool: ("?", "torch.bool")}
_DICTS = (dict, OrderedDict)
_NUMPY_DTYPES = {
    np.dtype(name): f"torch.{name}"
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}


class LayoutNode(NamedTuple):
    """A container. A child is another node, or None for a leaf."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple[Any, ...]


class ArrayLeaf(NamedTuple):
    """A leaf that is a block of numbers, and so can be copied straight to its row."""

    kind: type
    dtype: Any
    shape: tuple[int, ...]
    nbytes: int
    batch_dtype: str


class LeafLayout(NamedTuple):
    """A sample's containers, and the shape and type of each leaf."""

    tree: LayoutNode | None
    fields: tuple[ArrayLeaf | None, ...]  # One per leaf; None for one that is collated as usual.
    row_bytes: int
    divisible: bool  # Whether the trainer can cheaply join rows from several workers.


class Mismatch(Exception):
    """The error for a sample that does not have the layout."""


def learn(sample: Any) -> LeafLayout:
    custom = custom_collate_types()
    leaves: list[Any] = []
    tree = _learn_tree(sample, custom, leaves)
    fields = tuple([None if isinstance(leaf, custom) else _field(leaf) for leaf in leaves])
    row_bytes, divisible = 0, True
    for leaf, field in zip(leaves, fields, strict=True):
        if field is not None:
            row_bytes += field.nbytes
        elif isinstance(leaf, custom) or not (
            type(leaf) in SCALARS or isinstance(leaf, np.generic)
        ):
            divisible = False
    return LeafLayout(tree, fields, row_bytes, divisible)


def _learn_tree(value: Any, custom: tuple[Any, ...], leaves: list[Any]) -> LayoutNode | None:
    kind = type(value)
    if not isinstance(value, custom):
        if kind in _DICTS:
            children = [_learn_tree(item, custom, leaves) for item in value.values()]
            return LayoutNode(kind, tuple(value), tuple(children))
        if kind is tuple or kind is list or _is_namedtuple(value):
            return LayoutNode(
                kind, None, tuple([_learn_tree(item, custom, leaves) for item in value])
            )
    leaves.append(value)
    return None


def _is_namedtuple(value: Any) -> bool:
    # One with a constructor of its own may not take placeholders, or may change its values.
    return isinstance(value, tuple) and "_fields" in vars(type(value))


def _field(leaf: Any) -> ArrayLeaf | None:
    kind: Any = type(leaf)
    if kind in NUMBERS:
        code, batch_dtype = NUMBERS[kind]
        return ArrayLeaf(kind, code, (), struct.calcsize(code), batch_dtype)
    if kind is np.ndarray:
        if name := _NUMPY_DTYPES.get(leaf.dtype):
            return ArrayLeaf(kind, leaf.dtype, leaf.shape, leaf.nbytes, name)
        return None
    if not isinstance(leaf, torch.Tensor):
        return None
    if kind is not torch.Tensor:
        if vars(leaf) or not is_plain_subclass(leaf) or not _stacks_plainly(kind):
            return None
        leaf = leaf.as_subclass(torch.Tensor)
    if not is_dense(leaf) or leaf.requires_grad:
        return None
    dtype = leaf.dtype
    return ArrayLeaf(kind, dtype, tuple(leaf.shape), leaf.nbytes, DTYPE_NAMES[dtype])


@functools.cache
def _stacks_plainly(kind: type) -> bool:
    """torchvision's tensor subclasses stack into plain tensors; others keep their type."""
    try:
        stacked = torch.stack([torch.zeros(1, 1, 1, device="cpu").as_subclass(kind)])
    except Exception:
        return False
    return type(stacked) is torch.Tensor


def flatten(tree: LayoutNode | None, value: Any, leaves: list[Any]) -> list[Any]:
    """Append the leaves of `value` to `leaves`, or raise `Mismatch`."""
    if tree is None:
        leaves.append(value)
        return leaves
    kind: Any
    kind, keys, children = tree
    if type(value) is not kind or len(value) != len(children):
        raise Mismatch
    if keys is not None:
        try:
            value = [value[key] for key in keys]
        except KeyError:
            raise Mismatch from None
    for child, item in zip(children, value):  # noqa: B905 (lengths are checked, and this is hot)
        if child is None:
            leaves.append(item)
        else:
            flatten(child, item, leaves)
    return leaves


def build(tree: LayoutNode | None, leaves: Iterator[Any], as_batch: bool) -> Any:
    """Put leaves back in their containers. In a batch, plain tuples become lists."""
    if tree is None:
        return next(leaves)
    kind, keys, children = tree
    items = [build(child, leaves, as_batch) for child in children]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    if kind is tuple:
        return items if as_batch else tuple(items)
    return items if kind is list else kind(*items)


def column_kinds(tree: LayoutNode | None, inherited: type = list) -> Iterator[type]:
    """Per leaf, the sequence type in which the default collate hands its column to a rule."""
    if tree is None:
        yield inherited
    else:
        for child in tree.children:
            yield from column_kinds(child, tuple if tree.keys is None else list)


def snapshot(value: Any) -> Any:
    """A copy that survives the dataset's reuse of a buffer or container."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is torch.Tensor:
        return value.clone()
    if isinstance(value, np.ndarray):
        # Negative strides stay, since the default collate refuses them.
        return value if min(value.strides, default=0) < 0 else value.copy("K")
    if isinstance(value, torch.Tensor):
        clone = value if vars(value) else value.clone()
        return clone if type(clone) is kind else value
    if kind is tuple or kind is list:
        return kind(map(snapshot, value))
    if _is_namedtuple(value):
        return kind(*map(snapshot, value))
    if isinstance(value, MutableMapping):
        try:
            mapping = copy.copy(value)
            mapping.update({key: snapshot(item) for key, item in value.items()})
        except TypeError:
            return value
        return mapping
    return value


def weigh(value: Any, depth: int = 6) -> int:
    """Roughly the bytes in a sample of any shape."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, torch.Tensor):
        return value.nbytes if is_dense(value) else 0
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    if depth and isinstance(value, Mapping):
        value = list(value.values())
    if depth and isinstance(value, list | tuple):
        some = value[:64]
        return sum(weigh(item, depth - 1) for item in some) * len(value) // max(len(some), 1)
    return 8
