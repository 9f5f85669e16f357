"""Where one copy of an iterable dataset stands."""

from typing import Any, NamedTuple

from stoker._sampling.buffer_edits import joined, settled

ROUGH = "stoker rough"  # A key of a `saved` that a worker sends to be kept as `places`.


class Cursor(NamedTuple):
    """The place of one copy of a stream, after some batch."""

    batches: int = 0  # Taken from this copy in this epoch.
    check: int | None = None  # Digest of the last item, to tell whether a replay is true.
    saved: Any = None  # The stream's own state, if it keeps one,
    saved_at: int = 0  # as it was after this many batches,
    generators: Any = None  # and the global generators at that point.
    ended: bool = False
    epoch: int | None = None  # Of a persistent worker's copy that counts its epochs itself.
    places: Any = None  # A Mix's latest state, if that is too rough to resume from.
    is_old: bool = False  # It is in the epoch of a state of version 1 or 2.

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Cursor":
        return cls(*(stored[name] for name in cls._fields))

    def stored(self) -> dict[str, Any]:
        return self._asdict() | {"saved": settled(self.saved), "places": settled(self.places)}

    def then(self, later: "Cursor") -> "Cursor":
        """A worker leaves out what has not changed."""
        places = self.places
        if later.saved is not None:
            places = joined(self.places or self.saved, later.saved)
            if ROUGH not in places:
                return later._replace(saved=places)
        if later.ended:
            return later._replace(saved=None, saved_at=0, places=places)
        generators = self.generators if later.generators is None else later.generators
        return later._replace(
            saved=self.saved, saved_at=self.saved_at, generators=generators, places=places
        )

    def next_epoch(self) -> "Cursor":
        """What a copy that lives on carries into its next epoch."""
        carried = Cursor(saved=self.saved, generators=self.generators, epoch=self.epoch)
        return carried if self.ended else Cursor()
