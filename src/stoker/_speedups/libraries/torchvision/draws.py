"""torch's draws of single numbers: the same values from the same generator, in fewer calls."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stoker._speedups.libraries.torch.state import calls_are_redirected
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.watches import Calls

_RANDOM_FUNCTIONS = ("rand", "randint", "randn", "randperm", "random_", "uniform_", "normal_")
# What the draws here call, and the operators that a transform applies to a drawn number.
DRAWS = Calls(classes=(torch.Tensor,), methods="uniform_ random_ exp_ __lt__ __ge__ __bool__")


class ScalarDraws:
    """One thread's draws of single numbers, from a given generator or the global one."""

    def __init__(self, generator: torch.Generator | None = None) -> None:
        self.generator = generator
        with torch.inference_mode(False):
            self._real = torch.empty(1, dtype=torch.float32, device="cpu")
            self._whole = torch.empty(1, dtype=torch.int64, device="cpu")
        self._reals, self._wholes = self._real.numpy().data, self._whole.numpy().data

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        self._real.uniform_(low, high, generator=self.generator)
        return self._reals[0]

    def log_uniform(self, low: float, high: float) -> float:
        self._real.uniform_(low, high, generator=self.generator).exp_()
        return self._reals[0]

    def up_to(self, most: int) -> int:
        self._whole.random_(0, most + 1, generator=self.generator)
        return self._wholes[0]


_local = threading.local()


def global_draws() -> ScalarDraws | None:
    """This thread's draws from the global generator; None if torch would now draw otherwise."""
    if torch.get_default_dtype() is not torch.float32 or calls_are_redirected():
        return None
    if (draws := vars(_local).get("draws")) is None:
        draws = _local.draws = ScalarDraws()
    return draws


class Trial(TorchFunctionMode):
    """Two copies of the global generator, for a path and its library. `draws` uses the first."""

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        source = torch.default_generator if seed is None else torch.Generator().manual_seed(seed)
        state = source.get_state()
        self._copies = [torch.Generator().set_state(state) for _ in range(2)]
        self._generator, self.draws = self._copies[0], ScalarDraws(self._copies[0])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FUNCTIONS:
            kwargs = {**(kwargs or {}), "generator": self._generator}
        return func(*args, **(kwargs or {}))

    def agrees(self, ours: Callable[[], Any], theirs: Callable[[], Any]) -> bool:
        """Whether both return the same and draw the same. Neither moves the global generator."""
        with scope.libraries_alone(), self:
            result, self._generator = ours(), self._copies[1]
            is_same = result == theirs()
        return bool(is_same and self._copies[0].get_state().equal(self._copies[1].get_state()))
