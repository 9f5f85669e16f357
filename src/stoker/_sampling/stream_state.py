"""An iterable dataset's own state, by torchdata's protocol, and the draws that it depends on."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

from stoker._rng import generators
from stoker._rng.generators import States, borrowed, capture_globals, changed
from stoker._sampling.samplers import is_stateful

# Datasets that were given a state, which may still be in force when their next epoch begins.
_loaded: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def is_hugging_face(dataset: Any) -> bool:
    return any(kind.__module__ == "datasets.iterable_dataset" for kind in type(dataset).__mro__)


def state_loses_samples(dataset: Any) -> bool:
    """A Hugging Face stream leaves its shuffle buffer out of its state."""
    pending = [getattr(dataset, "_ex_iterable", None)] if is_hugging_face(dataset) else []
    while pending:
        if (stage := pending.pop()) is not None:
            if type(stage).__name__.startswith("BufferShuffled"):
                return True
            pending += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False


class StreamState:
    """The own state of one copy of a stream, during one epoch.

    A stream that shuffles from a global generator as it starts, and saves only how far it is,
    must draw the same again when it is resumed. So the draws of its start are noted too.
    """

    def __init__(self, dataset: Any) -> None:
        self.early = 0  # Items that must still come through `next_early`.
        self._dataset = dataset
        self._usable = not state_loses_samples(dataset)
        self._may_be_at_end = self._repeats_start = False
        self.at_iter: States = {}  # The generators that `iter()` drew from,
        self._at_first: States = {}  # and those that only the first item did.

    def load(self, saved: dict[str, Any]) -> None:
        dataset = self._dataset
        self._may_be_at_end = _loaded.pop(id(dataset), None) is not None
        if "dataset" in saved:
            if is_hugging_face(dataset) and saved["dataset"].get("epoch"):
                dataset.set_epoch(saved["dataset"]["epoch"])  # Or it would ignore the state.
            dataset.load_state_dict(copy.deepcopy(saved["dataset"]))
            _loaded[id(dataset)] = dataset
        elif self._may_be_at_end and is_hugging_face(dataset):
            dataset.load_state_dict(None)  # It would start every epoch from the loaded state.

    def begin(self, saved: dict[str, Any]) -> Iterator[Any]:
        """The iterator of a new epoch."""
        self._may_be_at_end |= "dataset" in saved
        before = capture_globals()
        iterator: Any = iter(self._dataset)
        if "iterator" in saved:  # What was left of an epoch has been dealt out again.
            iterator.load_state_dict(copy.deepcopy(saved["iterator"]))
        self.at_iter = changed(before, capture_globals())
        self._usable &= is_stateful(self._dataset) or is_stateful(iterator)
        self.early = 2 if self._usable else 0
        return iterator

    def carry_on(self, saved: dict[str, Any]) -> Iterator[Any]:
        """The iterator of an epoch that had reached `saved`."""
        self._may_be_at_end = False
        self.at_iter, self._at_first = saved.get("at_iter", {}), saved.get("at_first", {})
        with borrowed(self.at_iter):
            iterator: Any = iter(self._dataset)
            if "iterator" in saved:
                iterator.load_state_dict(copy.deepcopy(saved["iterator"]))
        self._repeats_start, self.early = True, 1
        return iterator

    def next_early(self, iterator: Iterator[Any]) -> Any:
        self.early -= 1
        if self._repeats_start:
            with borrowed(self._at_first):
                return next(iterator)
        before = capture_globals()
        try:
            item = next(iterator)
        except StopIteration:
            if self._may_be_at_end:  # It is started again, and must then draw the same.
                generators.restore(generators.GLOBALS, before | self.at_iter)
            raise
        drawn, self._may_be_at_end = changed(before, capture_globals()), False
        if self.early:
            self._at_first = drawn
        else:  # What the second item draws from too is drawn for each item.
            self._at_first = {n: state for n, state in self._at_first.items() if n not in drawn}
        return item

    def was_at_end(self) -> bool:
        """Asked when the stream ends: whether it only finished the epoch before this one."""
        answer, self._may_be_at_end = self._may_be_at_end, False
        return answer

    def take(
        self, iterator: Iterator[Any], ended: bool, is_mix: bool = False
    ) -> dict[str, Any] | None:
        """`is_mix`: the state is wanted even if it is rough or at the end, for the next epoch."""
        undecided = self.early and self._at_first and not (self._repeats_start or ended)
        if not self._usable or undecided or (ended and is_hugging_face(self._dataset)):
            return None
        owners = {"dataset": self._dataset}
        if iterator is not self._dataset and (is_mix or not ended):
            owners["iterator"] = iterator
        try:
            states = {n: o.state_dict() for n, o in owners.items() if is_stateful(o)}
        except Exception:  # Nobody may ever ask for the state; a replay serves if they do.
            self._usable = False
            return None
        own = states.get("iterator", {})
        if own is None or (type(own) is dict and own.get("is_rough") is True and not is_mix):
            return None
        if states and not ended:
            states |= {"at_iter": self.at_iter, "at_first": self._at_first}
        return states or None
