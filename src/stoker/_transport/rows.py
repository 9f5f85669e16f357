"""Collation in place: each sample is copied straight to its row of the batch."""

import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from stoker._transport.layout import (
    SCALARS,
    Field,
    Layout,
    Mismatch,
    build,
    column_kinds,
    flatten,
    snapshot,
)
from stoker._transport.parcel import ALIGNMENT, TORCH_DTYPES, Placed, Span, read_span
from stoker._transport.segment import Segment, copy_bytes, round_up
from stoker._transport.slots import Slot

MOST_PARTS = 64
CLAIM_BYTES = 8 * MOST_PARTS  # The head of a slot that several workers fill.


class Share(NamedTuple):
    """The rows of a batch that one worker produced."""

    layout: Layout
    offsets: list[int]
    placed: list[int]  # Rows whose fields are in the slot.
    columns: list[list[Any]]  # Per leaf that is no field, its value in each placed row.
    loose: dict[int, Any]  # Rows that did not fit the layout, as whole samples.


def arrange(layout: Layout, size: int, start: int = 0) -> tuple[list[int], int]:
    """The offset of each leaf's column in a batch of `size` rows, and where they end."""
    offsets = []
    for field in layout.fields:
        offsets.append(start)
        if field is not None:
            start += round_up(field.nbytes * size, ALIGNMENT)
    return offsets, start


def claim(segment: Segment, part: int, layout: Layout) -> bool:
    """Announce this part's layout; false if another part, with another layout, got in first.

    Each part writes before it reads, so two that differ cannot both go ahead.
    """
    mark = zlib.crc32(repr(layout).encode(errors="replace")) + 1
    cells = segment.view[:CLAIM_BYTES].cast("q")
    cells[part] = mark
    with threading.Lock():  # A memory barrier.
        return set(cells) <= {0, mark}


def clear_claims(segment: Segment) -> None:
    segment.view[:CLAIM_BYTES] = bytes(CLAIM_BYTES)


class RowWriter:
    """Fills rows in `segment`. With no segment, every row stays loose."""

    def __init__(self, layout: Layout, offsets: list[int], segment: Segment | None) -> None:
        self.share = Share(layout, offsets, [], [[] for _ in layout.fields], {})
        self._segment = segment
        self._leaves = list(zip(layout.fields, offsets, self.share.columns, strict=True))

    def add(self, row: int, sample: Any) -> None:
        share, segment = self.share, self._segment
        try:
            if segment is None:
                raise Mismatch
            leaves = flatten(share.layout.tree, sample, [])
            for leaf, (field, offset, column) in zip(leaves, self._leaves):  # noqa: B905
                if field is None:
                    column.append(leaf if type(leaf) in SCALARS else snapshot(leaf))
                else:
                    _write(leaf, field, segment, offset + row * field.nbytes)
        except Mismatch:
            for column in share.columns:
                del column[len(share.placed) :]
            share.loose[row] = snapshot(sample)
        else:
            share.placed.append(row)


def _write(leaf: Any, field: Field, segment: Segment, offset: int) -> None:
    kind, dtype, shape, count, _ = field
    if type(leaf) is not kind:
        raise Mismatch
    if kind is np.ndarray:
        if leaf.dtype != dtype or leaf.shape != shape or min(leaf.strides, default=0) < 0:
            raise Mismatch
        segment.warm(offset, count)
        np.ndarray(shape, dtype, segment.view, offset)[...] = leaf
        return
    if kind is not torch.Tensor:
        leaf = leaf.as_subclass(torch.Tensor)
    try:
        fits = leaf.dtype is dtype and leaf.shape == shape and leaf.is_cpu
        source = leaf.data_ptr()
    except RuntimeError:  # Sparse and nested tensors.
        raise Mismatch from None
    if not fits or leaf.requires_grad:
        raise Mismatch
    if count > 1 << 14:
        segment.warm(offset, count)
    if not count:
        return
    if leaf.is_contiguous() and not (leaf.is_conj() or leaf.is_neg()):
        copy_bytes(segment.address + offset, source, count)
    else:
        _row_view(field, segment, offset).copy_(leaf)


def _row_view(field: Field, segment: Segment, offset: int) -> Any:
    if field.kind is np.ndarray:
        return np.ndarray(field.shape, field.dtype, segment.view, offset)
    dtype = TORCH_DTYPES[field.batch_dtype]
    if not field.nbytes:
        return torch.empty(field.shape, dtype=dtype, device="cpu")
    row = segment.view[offset : offset + field.nbytes]
    return torch.frombuffer(row, dtype=dtype).view(field.shape)


def is_complete(shares: Sequence[Share]) -> bool:
    """Whether the rows lie in the slot as one batch, with no gap and none loose."""
    expected = 0
    for share in shares:
        if share.loose or share.layout != shares[0].layout or share.placed[0] != expected:
            return False
        expected += len(share.placed)
        if share.placed[-1] != expected - 1:
            return False
    return True


def join(shares: Sequence[Share], slot: Slot | None = None) -> Any:
    """The batch of complete shares. Without `slot`, its fields are left to be packed."""
    layout, offsets = shares[0].layout, shares[0].offsets
    size = shares[-1].placed[-1] + 1
    collated: list[Any] = []
    kinds = column_kinds(layout.tree) if None in layout.fields else None
    for leaf, field in enumerate(layout.fields):
        kind = next(kinds) if kinds else list
        if field is None:
            column = [value for share in shares for value in share.columns[leaf]]
            collated.append(default_collate(kind(column)))
            continue
        shape = (size, *field.shape)
        span: Span = (field.batch_dtype, shape, None, offsets[leaf], size * field.nbytes)
        collated.append(read_span(span, slot.segment.address, slot) if slot else Placed(span))
    return build(layout.tree, iter(collated), as_batch=True)


def as_samples(shares: Sequence[Share], segment: Segment | None) -> dict[int, Any]:
    """Every row as a sample again, in order, for ordinary collation. They alias `segment`."""
    samples = {}
    for layout, offsets, placed, columns, loose in shares:
        samples.update(loose)
        for number, row in enumerate(placed):
            assert segment is not None
            leaves = (
                _row_view(field, segment, offset + row * field.nbytes) if field else column[number]
                for field, offset, column in zip(layout.fields, offsets, columns, strict=True)
            )
            samples[row] = build(layout.tree, leaves, as_batch=False)
    return dict(sorted(samples.items()))
