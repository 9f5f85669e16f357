"""The check that ranks which step together are in the same epoch."""

import contextlib
from collections.abc import Hashable

from stoker._checkpoint.rank_store import RankStore
from stoker._engine.turns.mailbox import RankMailbox, mailbox_of
from stoker._util.errors import StokerError

_MOST_PASSES = 1000  # Each leaves a key in the store.


class EpochCheck:
    """Compares the ranks' nth passes with collectives. The verdict comes a step later, for all."""

    def __init__(self) -> None:
        self.is_due = False
        self.is_in_step = True  # Whether every rank is sure to count the same passes.
        self.shift = 0  # Ranks that cycle through unequal shares resume in different epochs.
        self._stretch = self.passes = 0
        self._mailbox: RankMailbox | None = None
        self._clock: int | None = None
        self._topic = ""

    def start_again(self, epoch: int) -> None:
        self._stretch, self.passes = self._stretch + 1, 0
        self.shift, self.is_in_step = epoch, False

    def post(
        self, store: RankStore, facts: Hashable, epoch: int | None, matters: bool, clock: int | None
    ) -> None:
        """`matters`: the order is stoker's, or stoker has chosen its epoch."""
        mailbox = self._mailbox = mailbox_of(store, self, ("check", facts))
        self.passes, self._topic = self.passes + 1, ""
        if epoch is None or self.passes > _MOST_PASSES:
            return
        with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
            topic = f"{self._stretch}/{self.passes}"
            while mailbox.is_settled(f"{topic}/void"):
                topic += "+"
            self._topic = topic
            rank, theirs, is_strict = mailbox.settle(topic, (mailbox.rank, epoch, matters))
            if theirs != epoch and (matters or is_strict):
                mailbox.settle("apart", f"ranks {rank} and {mailbox.rank}")
            self.is_due, self._clock = True, clock

    def take_back(self) -> None:
        """The latest pass was this rank's alone."""
        self.passes, self.is_due = self.passes - 1, False
        if self._mailbox is not None and self._topic:
            self._mailbox.settle(f"{self._topic}/void", True)

    def conclude(self, clock: int | None) -> None:
        if not self.is_due or clock == self._clock or self._mailbox is None:
            return
        self.is_due, who = False, None
        with contextlib.suppress(RuntimeError):
            who = self._mailbox.is_settled("apart") and self._mailbox.settle("apart", None)
        if who:
            raise StokerError(
                f"{who} step together but are in different epochs of this loader, so they take "
                "their shares from different orders, and lose and repeat samples. Call set_epoch "
                "with the same number on every rank, or on none, and load states of one moment"
            )
