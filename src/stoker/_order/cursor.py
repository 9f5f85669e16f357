"""Where one copy of an iterable dataset stands."""

from typing import Any, NamedTuple


class Cursor(NamedTuple):
    batches: int = 0  # Taken from this copy in this epoch.
    check: int | None = None  # Digest of the last item, to tell whether a replay is true.
    saved: Any = None  # The stream's own state, if it keeps one,
    saved_at: int = 0  # as it was after this many batches,
    generators: Any = None  # and the global generators at that point.
    ended: bool = False

    def then(self, later: "Cursor") -> "Cursor":
        """A worker leaves out what has not changed."""
        if later.saved is not None or later.ended:
            return later
        generators = self.generators if later.generators is None else later.generators
        return self._replace(batches=later.batches, check=later.check, generators=generators)

    def next_epoch(self) -> "Cursor":
        """What a copy that lives on carries into its next epoch."""
        return Cursor(saved=self.saved, generators=self.generators) if self.ended else Cursor()
