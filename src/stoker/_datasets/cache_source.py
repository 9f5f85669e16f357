"""Reads the samples that a cache lacks, and judges whether each may be kept."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

from stoker._datasets.digests import sample_digest
from stoker._datasets.draws import Generators, drawing
from stoker._datasets.probe import varying

_MOST_SECOND_READS = 64


class Source:
    """Watches the random generators during each read. One serves one process."""

    def __init__(self, dataset: Any, self_seeded: frozenset[str]) -> None:
        self.pid = os.getpid()
        self._dataset = dataset
        self._generators = Generators(dataset, self_seeded)
        self._threaded = False
        self._second_reads = 0

    def read(self, index: int, has_transform: bool) -> tuple[Any, str]:
        """The sample, and what speaks against keeping it, which completes "the dataset ..."."""
        self._threaded |= threading.current_thread() is not threading.main_thread()
        if self._threaded and (has_transform or self._second_reads >= _MOST_SECOND_READS):
            # Other threads draw all the time, so the generators would tell nothing.
            return self._dataset[index], ""
        seed, before = torch.initial_seed(), self._generators.states()
        sample = self._dataset[index]
        moved = self._generators.moved_since(before)
        if not moved:
            return sample, ""
        if not self._threaded:
            return sample, drawing(moved)
        if seed != torch.initial_seed():  # The loader began another batch.
            return sample, ""
        # This thread may have drawn or another may have: only the values can tell.
        digest = sample_digest(sample)
        sample = self._dataset[index]
        if sample_digest(sample) == digest:
            self._second_reads += 1
            return sample, ""
        self._second_reads = 0
        return sample, varying(index)
