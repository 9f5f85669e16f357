"""Calling readers under a cache, without a loader."""

import functools
import os

from speedups_kit import outcome

from stoker._file_cache.location import CacheOptions, open_cache
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.session import Speedups


class Cached:
    """A cache, and one process's use of it. Each call of `load` is a sample and a batch."""

    def __init__(self, size=1 << 30, folder=None, length=None, speedups=True):
        folder = folder and os.fspath(folder)
        self.cache = open_cache(CacheOptions(size, folder, os.urandom(8).hex()))
        self._session = Speedups(speedups, self.cache, None if length is None else range(length))
        self.begin_epoch = self.cache.begin_epoch
        self.begin_epoch()

    def load(self, function, *arguments):
        with self._session:
            return self._session.load(lambda _: function(*arguments), None)

    def client(self, function):
        """`function(the interface for readers)`."""
        return self.load(lambda: function(scope.cache()))

    def counts(self):
        """The cache's counts since the last call."""
        return self._session.take_usage().cache

    def assert_as_library(self, function, note=""):
        """Twice, since the second time it may come from the cache."""
        expected = outcome(function, False)[0]
        for _ in range(2):
            actual = outcome(functools.partial(self.load, function), False)[0]
            is_same = actual == expected  # pytest would take minutes to show a difference.
            assert is_same, f"{note}: {str(actual)[:400]} != {str(expected)[:400]}"
