"""The keys of the process group's store that belong to one loader."""

import pickle
import zlib
from collections import Counter
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from stoker._checkpoint.rank_store import RankStore


class RankMailbox:
    """A place to post values and to read other ranks', with no collective and no wait."""

    def __init__(self, store: RankStore, facts: Hashable, twin: int = 0) -> None:
        self._store, self.rank, self.world = store, store.rank, store.world
        self.kind, self.twin = f"{zlib.crc32(ascii(facts).encode()):08x}", twin
        self._generation = store.generation
        self.posted: dict[str, Any] = {}

    def _key(self, topic: str) -> str:
        return f"{self.kind}/{self.twin}/{topic}"

    def post(self, topic: str, value: Any) -> None:
        self.posted[topic] = value
        self._store.put(self._key(topic), pickle.dumps(value))

    def read(self, *topics: str) -> list[Any] | None:
        """None until all of them have been posted."""
        if self._generation != (generation := self._store.follow()):
            self._generation = generation
            for topic, value in list(self.posted.items()):
                self.post(topic, value)
        found = self._store.get(*map(self._key, topics))
        return None if found is None else list(map(pickle.loads, found))

    def read_all(self, topic: str) -> list[Any] | None:
        """What each rank has posted under the topic and its own number."""
        return self.read(*(f"{topic}/{rank}" for rank in range(self.world)))

    def settle(self, topic: str, value: Any) -> Any:
        """The value of the first rank to come."""
        return pickle.loads(self._store.settle(self._key(topic), pickle.dumps(value)))

    def is_settled(self, topic: str) -> bool:
        return self._store.is_settled(self._key(topic))


_twins: "WeakKeyDictionary[RankStore, Counter[Hashable]]" = WeakKeyDictionary()
_by_loader: "WeakKeyDictionary[Any, dict[Hashable, RankMailbox]]" = WeakKeyDictionary()


def mailbox_of(store: RankStore, loader: Any, facts: Hashable) -> RankMailbox:
    """A loader's mailbox. Ranks know it by `facts`, and by how many others had those before it."""
    own = _by_loader.setdefault(loader, {})
    if (store, facts) not in own:
        twins = _twins.setdefault(store, Counter())
        own[store, facts] = RankMailbox(store, facts, twins[facts])
        twins[facts] += 1
    return own[store, facts]
