"""A loader's warnings. Each is raised once, at a point where an exception would lose nothing."""

import logging
from collections import Counter, deque
from collections.abc import Hashable

from stoker._util.errors import warn

log = logging.getLogger("stoker")


class Notices:
    """The warnings that are due, and the topics of those already given."""

    def __init__(self) -> None:
        self.pending: deque[str] = deque()
        self._topics: set[Hashable] = set()
        # For the summary at exit: the mistakes that were mended, and the sums of `ReadTimer`.
        self.repairs: set[str] = set()
        self.read_times: Counter[str] = Counter()

    def has_told(self, topic: Hashable) -> bool:
        return topic in self._topics

    def once(self, topic: Hashable, text: str | None) -> None:
        if text and topic not in self._topics:
            self._topics.add(topic)
            self.pending.append(text)

    def report(self, topic: Hashable, text: str) -> None:
        """For what must never go unreported: a warning the first time, then a log record."""
        if topic in self._topics:
            log.warning("%s", text)
        else:
            self.once(topic, text)

    def report_at_once(self, topic: Hashable, text: str) -> None:
        """As `report`, for a thread other than the loop's."""
        if topic in self._topics:
            log.warning("%s", text)
        else:
            self._topics.add(topic)
            try:
                warn(text)
            except Warning:  # Filters make it an error, which nobody could catch in this thread.
                log.warning("%s", text)

    def flush(self) -> None:
        while self.pending:
            warn(self.pending.popleft())
