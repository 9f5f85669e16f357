"""The self-checks, which compare each fast path with the installed library."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker._speedups.runtime import scope

CHECKED_FIRST = 2  # Uses in each process that are all compared with the library's result.
CHECKED_EVERY = 251  # After those. A prime, so that no pattern in the data keeps clear of it.

switched_off: dict[str, str] = {}  # The warning for each path that is off in this process.


def _facts(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        dense = value.as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8)
        return value.dtype, value.shape, value.stride(), dense.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.num, value.tobytes()
    return value


def are_same(ours: Any, theirs: Any) -> bool:
    """Whether two results are equal, and if they are arrays or tensors, also laid out alike."""
    return type(ours) is type(theirs) and bool(_facts(ours) == _facts(theirs))


class FastPath:
    """One kind of shortcut. `self_test` compares it with the library on made-up inputs."""

    def __init__(self, name: str, library: str, self_test: Callable[[], Any] | None = None) -> None:
        self.name, self._library, self._self_test = name, library, self_test
        self._uses = 0

    def is_on(self) -> bool:
        """Whether it may be used. If not, the current sample notes that."""
        if (self_test := self._self_test) is not None and self.name not in switched_off:
            with scope.libraries_alone():
                try:
                    if not self_test():
                        self.switch_off()
                except Exception as error:
                    self.switch_off(error)
            self._self_test = None
        if self.name in switched_off:
            scope.decline(f"{self.name} is switched off")
        return self.name not in switched_off

    def is_due(self) -> bool:
        """Count a use, and say whether its result must be compared with the library's."""
        self._uses += 1
        return self._uses <= CHECKED_FIRST or not self._uses % CHECKED_EVERY

    def checked(self, ours: Any, by_library: Callable[[], Any], compare: Any = are_same) -> Any:
        """Count a use and return its result, or the library's if a check finds that it differs."""
        if self.is_due():
            with scope.libraries_alone():
                is_same = compare(ours, expected := by_library())
            if not is_same:
                self.switch_off()
                return expected
        scope.take(self.name)
        return ours

    def switch_off(self, error: Exception | None = None) -> None:
        fault = f"gave another result than the installed {self._library}"
        if error is not None:
            fault = f"failed its check against the installed {self._library} ({error!r})"
        switched_off.setdefault(
            self.name,
            f'The speedup "{self.name}" {fault}, so it is switched off, and {self._library} '
            "does that work instead.",
        )
        scope.decline(f"{self.name} is switched off")
