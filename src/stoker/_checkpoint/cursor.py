"""Where one copy of an iterable dataset stands."""

from typing import Any, NamedTuple


class Cursor(NamedTuple):
    """The place of one copy of a stream, after some batch."""

    batches: int = 0  # Taken from this copy in this epoch.
    check: int | None = None  # Digest of the last item, to tell whether a replay is true.
    saved: Any = None  # The stream's own state, if it keeps one,
    saved_at: int = 0  # as it was after this many batches,
    generators: Any = None  # and the global generators at that point.
    ended: bool = False
    epoch: int | None = None  # Of a persistent worker's copy that counts its epochs itself.

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Cursor":
        return cls(*(stored[name] for name in cls._fields))

    def then(self, later: "Cursor") -> "Cursor":
        """A worker leaves out what has not changed."""
        if later.saved is not None or later.ended:
            return later
        generators = self.generators if later.generators is None else later.generators
        return later._replace(saved=self.saved, saved_at=self.saved_at, generators=generators)

    def next_epoch(self) -> "Cursor":
        """What a copy that lives on carries into its next epoch."""
        carried = Cursor(saved=self.saved, generators=self.generators, epoch=self.epoch)
        return carried if self.ended else Cursor()
