"""Tiny batches that are all alike, for which setting up costs more than the rows do."""

from typing import NamedTuple

from stoker._torch_private import collate_map
from stoker._transport.parcel import Parcel
from stoker._transport.rows import RowWriter


class Mould(NamedTuple):
    """A finished batch's writer and parcel, which serve the next one but for the bytes."""

    writer: RowWriter
    size: int
    end: int
    parcel: Parcel
    rules: dict[object, object]  # Of the default collate, which a dataset may add to.

    @staticmethod
    def of(writer: RowWriter, size: int, end: int, parcel: Parcel) -> "Mould | None":
        share = writer.share
        if parcel.inline is None or None in share.layout.fields or len(share.placed) != size:
            return None
        if writer.segment is None or writer.segment.view.obj is not parcel.inline:
            return None
        return Mould(writer, size, end, parcel, dict(collate_map))

    def suits(self, size: int) -> bool:
        return size == self.size and self.rules == collate_map

    def cast(self) -> Parcel:
        """The parcel of the rows that the writer now holds."""
        pickled, spans, inline, nbytes = self.parcel
        assert inline is not None
        return Parcel(pickled, spans, inline[:], nbytes)
