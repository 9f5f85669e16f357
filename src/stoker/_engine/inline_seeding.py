"""The draws of a loader with workers, where `num_workers="auto"` has chosen to have none."""

from collections.abc import Callable
from typing import Any, TypeVar

from stoker._protocol.messages import Begin
from stoker._rng.twisters import SetAside
from stoker._worker.failures import SampleError
from stoker._worker.map_source import MapSource
from stoker._worker.seeding import Seeder

Result = TypeVar("Result")


class InlineSeeding:
    """Seeds each sample as a worker would, and leaves the training process's generators alone.

    A tiny sample would notice its seed. So if the first batch draws nothing, later ones go
    unseeded. One that draws after all is loaded again with its seeds, and seeding stays on.
    """

    def __init__(self, source: MapSource, base_seed: int) -> None:
        self._source = source
        self._base_seed = base_seed
        self._aside = SetAside()
        self._watcher: _WatchingSeeder | None = _WatchingSeeder(base_seed, self._aside.state)
        self._is_seeded = True
        source.begin(Begin(0, 0, base_seed, 0, None))
        source.use_seeder(self._watcher)

    def load(self, load: Callable[..., Result], *arguments: Any) -> Result:
        """`load(*arguments)`, which makes one batch from the source."""
        aside = self._aside
        if not self._is_seeded:
            try:
                with aside:
                    result = load(*arguments)
                if not aside.moved:
                    return result
            except SampleError:
                if not aside.moved:
                    raise
            self._seed(True)
        with aside:
            result = load(*arguments)
            if self._watcher is not None:
                self._seed(self._watcher.saw_draws())
        return result

    def _seed(self, is_seeded: bool) -> None:
        self._source.use_seeder(Seeder(self._base_seed, None) if is_seeded else None)
        self._watcher, self._is_seeded = None, is_seeded


class _WatchingSeeder(Seeder):
    """A seeder that notices whether its seeds are used."""

    def __init__(self, base_seed: int, state: Callable[[], object]) -> None:
        super().__init__(base_seed, None)
        self._state = state
        self._seeded: object = None
        self._saw_draws = False

    def load(self, get: Callable[[Any], Any], position: int, key: Any) -> Any:
        self.saw_draws()
        self._seeded = super().load(lambda _: self._state(), position, key)
        return get(key)

    def saw_draws(self) -> bool:
        self._saw_draws |= self._seeded not in (None, self._state())
        return self._saw_draws
