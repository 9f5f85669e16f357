"""Collation in place: each sample is copied straight to its row of the batch."""

import struct
import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from stoker._transport.layout import (
    NUMBERS,
    SCALARS,
    ArrayLeaf,
    LeafLayout,
    Mismatch,
    build,
    column_kinds,
    flatten,
    snapshot,
)
from stoker._transport.segment import WARMED_BYTES, Segment, copy_few_bytes, round_up
from stoker._transport.serialization import (
    ALIGNMENT,
    INLINE_BYTES,
    TORCH_DTYPES,
    Placed,
    Span,
    is_dense,
    read_span,
)
from stoker._transport.slots import Slot

MOST_PARTS = 64
_NO_FIELD = (None,) * 4
_FEW_BYTES = 512  # Copying so few twice is quicker than making an array to copy them into.
CLAIM_BYTES = 8 * MOST_PARTS  # The head of a slot that several workers fill.


class PartialBatch(NamedTuple):
    """The rows of a batch that one worker produced."""

    layout: LeafLayout
    offsets: list[int]
    placed: list[int]  # Rows whose fields are in the slot.
    columns: list[list[Any]]  # Per leaf that is no field, its value in each placed row.
    loose: dict[int, Any]  # Rows that did not fit the layout, as whole samples.


def arrange(layout: LeafLayout, size: int, start: int = 0) -> tuple[list[int], int]:
    """The offset of each leaf's column in a batch of `size` rows, and where they end."""
    offsets = []
    for field in layout.fields:
        offsets.append(start)
        if field is not None:
            start += round_up(field.nbytes * size, ALIGNMENT)
    return offsets, start


def claim(segment: Segment, part: int, layout: LeafLayout) -> bool:
    """Announce this part's layout; false if another part, with another layout, got in first.

    Each part writes before it reads, so two that differ cannot both go ahead.
    """
    mark = zlib.crc32(repr(layout).encode(errors="replace")) + 1
    cells = segment.view[:CLAIM_BYTES].cast("q")
    cells[part] = mark
    # Only a release followed by an acquisition keeps a write ahead of a read on ARM too.
    lock = threading.Lock()
    with lock:
        pass
    with lock:
        return set(cells) <= {0, mark}


def clear_claims(segment: Segment) -> None:
    segment.view[:CLAIM_BYTES] = bytes(CLAIM_BYTES)


class RowWriter:
    """A writer of samples to their rows in `segment`. With no segment, it keeps them whole."""

    def __init__(self, layout: LeafLayout, offsets: list[int], segment: Segment | None) -> None:
        self.partial = PartialBatch(layout, offsets, [], [[] for _ in layout.fields], {})
        self.segment = segment
        self._leaves = list(zip(layout.fields, offsets, self.partial.columns, strict=True))
        # Python unpacks one plain tuple far more quickly than a named one within another.
        self._steps: list[Any] = [
            (*(field or _NO_FIELD)[:4], field, offset, column)
            for field, offset, column in self._leaves
        ]
        self._views: dict[int, torch.Tensor] = {}
        tree = layout.tree
        is_flat = tree is not None and tree.keys is None and not any(tree.children)
        # Of samples that are a plain sequence of their leaves.
        self._flat_kind: Any = tree.kind if tree and is_flat else None

    def rewind(self) -> None:
        """Start on another batch in the same memory."""
        self.partial.loose.clear()
        for filled in (self.partial.placed, *self.partial.columns):
            filled.clear()

    def next_row(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
        """The first field's next row, if it is such a tensor. Filled there, it is not copied."""
        (field, offset, _), partial = self._leaves[0], self.partial
        if self.segment is None or field is None or field[:3] != (Tensor, dtype, shape):
            return None
        if field.nbytes <= WARMED_BYTES or partial.loose or not partial.placed:
            return None
        offset += (partial.placed[-1] + 1) * field.nbytes
        self.segment.warm(offset, field.nbytes)
        return _row_view(field, self.segment, offset)

    def add(self, row: int, sample: Any) -> None:
        """This runs for every sample, so it makes as few calls as it can."""
        partial, segment, steps = self.partial, self.segment, self._steps
        leaves: Any
        try:
            if segment is None:
                raise Mismatch
            if type(sample) is self._flat_kind and len(sample) == len(steps):
                leaves = sample
            elif partial.layout.tree is None:
                leaves = (sample,)
            else:
                leaves = flatten(partial.layout.tree, sample, [])
            at = 0  # Quicker than zip or enumerate, for a few leaves.
            for leaf in leaves:
                kind, dtype, shape, count, field, offset, column = steps[at]
                at += 1
                if field is None:
                    column.append(leaf if type(leaf) in SCALARS else snapshot(leaf))
                    continue
                offset += row * count
                if type(leaf) is not kind:
                    raise Mismatch
                if kind is not Tensor:
                    if kind in NUMBERS:
                        struct.pack_into(dtype, segment.view, offset, leaf)
                        continue
                    if kind is np.ndarray:
                        _write_array(leaf, field, segment, offset)
                        continue
                    leaf = leaf.as_subclass(Tensor)
                if leaf.dtype is not dtype or leaf.shape != shape or leaf.requires_grad:
                    raise Mismatch
                if not leaf.is_cpu or not count:
                    if not is_dense(leaf):
                        raise Mismatch
                elif (view := self._views.get(offset)) is not None:
                    view.copy_(leaf)
                elif leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg()):
                    if count <= WARMED_BYTES:
                        copy_few_bytes(segment.address + offset, leaf.data_ptr(), count)
                    elif leaf.data_ptr() != segment.address + offset:
                        segment.write(offset, leaf.data_ptr(), count)
                else:
                    segment.warm(offset, count)
                    self._views[offset] = _row_view(field, segment, offset).copy_(leaf)
        # Too large an integer is a struct.error; sparse and nested tensors raise the last.
        except (Mismatch, struct.error, RuntimeError):
            for column in partial.columns:
                del column[len(partial.placed) :]
            partial.loose[row] = snapshot(sample)
        else:
            partial.placed.append(row)


def _write_array(leaf: np.ndarray, field: ArrayLeaf, segment: Segment, offset: int) -> None:
    dtype, shape, count = field.dtype, field.shape, field.nbytes
    if leaf.dtype != dtype or leaf.shape != shape or (shape and min(leaf.strides) < 0):
        raise Mismatch
    if count <= _FEW_BYTES:
        segment.view[offset : offset + count] = leaf.tobytes()
    elif count > INLINE_BYTES and leaf.flags.c_contiguous:
        segment.write(offset, leaf.ctypes.data, count)
    else:
        segment.warm(offset, count)
        np.ndarray(shape, dtype, segment.view, offset)[...] = leaf


def _row_view(field: ArrayLeaf, segment: Segment, offset: int) -> Any:
    if field.kind in NUMBERS:
        return struct.unpack_from(field.dtype, segment.view, offset)[0]
    if field.kind is np.ndarray:
        return np.ndarray(field.shape, field.dtype, segment.view, offset)
    dtype = TORCH_DTYPES[field.batch_dtype]
    if not field.nbytes:
        return torch.empty(field.shape, dtype=dtype, device="cpu")
    row = segment.view[offset : offset + field.nbytes]
    return torch.frombuffer(row, dtype=dtype).view(field.shape)


def is_complete(partials: Sequence[PartialBatch]) -> bool:
    """Whether the rows lie in the slot as one batch, with no gap and none loose."""
    expected = 0
    for partial in partials:
        if partial.loose or partial.layout != partials[0].layout or partial.placed[0] != expected:
            return False
        expected += len(partial.placed)
        if partial.placed[-1] != expected - 1:
            return False
    return True


def join(partials: Sequence[PartialBatch], slot: Slot | None = None) -> Any:
    """The batch of complete parts. Without `slot`, its fields are left to be serialized."""
    layout, offsets = partials[0].layout, partials[0].offsets
    size = partials[-1].placed[-1] + 1
    collated: list[Any] = []
    kinds = column_kinds(layout.tree) if None in layout.fields else None
    for leaf, field in enumerate(layout.fields):
        kind = next(kinds) if kinds else list
        if field is None:
            column = [value for partial in partials for value in partial.columns[leaf]]
            collated.append(default_collate(kind(column)))
            continue
        shape = (size, *field.shape)
        span: Span = (field.batch_dtype, shape, None, offsets[leaf], size * field.nbytes)
        collated.append(read_span(span, slot.segment.address, slot) if slot else Placed(span))
    return build(layout.tree, iter(collated), as_batch=True)


def as_samples(partials: Sequence[PartialBatch], segment: Segment | None) -> dict[int, Any]:
    """Every row as a sample again, in order, for ordinary collation. They alias `segment`."""
    samples = {}
    for layout, offsets, placed, columns, loose in partials:
        samples.update(loose)
        for number, row in enumerate(placed):
            assert segment is not None
            leaves = (
                _row_view(field, segment, offset + row * field.nbytes) if field else column[number]
                for field, offset, column in zip(layout.fields, offsets, columns, strict=True)
            )
            samples[row] = build(layout.tree, leaves, as_batch=False)
    return dict(sorted(samples.items()))
