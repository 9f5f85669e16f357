"""The reuse of one tiny batch's set-up for the next, since it costs more than the rows do."""

from typing import NamedTuple

from stoker._transport.rows import RowWriter
from stoker._transport.serialization import SerializedBatch
from stoker._util.torch_private import collate_map


class ReusableBatch(NamedTuple):
    """A finished batch's writer and pickle, which the next batch reuses with new bytes."""

    writer: RowWriter
    size: int
    end: int
    serialized: SerializedBatch
    rules: dict[object, object]  # Of the default collate, which a dataset may add to.

    @staticmethod
    def of(
        writer: RowWriter, size: int, end: int, serialized: SerializedBatch
    ) -> "ReusableBatch | None":
        partial, segment = writer.partial, writer.segment
        is_all_bytes = None not in partial.layout.fields and len(partial.placed) == size
        if not is_all_bytes or segment is None or segment.view.obj is not serialized.inline:
            return None
        return ReusableBatch(writer, size, end, serialized, dict(collate_map))

    def suits(self, size: int) -> bool:
        return size == self.size and self.rules == collate_map

    def copy(self) -> SerializedBatch:
        """The serialized batch of the rows that the writer now holds."""
        pickled, spans, inline, nbytes = self.serialized
        assert inline is not None
        return SerializedBatch(pickled, spans, inline[:], nbytes)
