"""Computing a plan, and comparing the result with what its library makes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stoker._native import native
from stoker._speedups.pixels.plans import Box, Plan, Unsupported
from stoker._speedups.runtime import scope
from stoker._speedups.runtime.paths import FastPath

# On fewer pixels a library was measured to be quicker: with some steps, and with decoding alone.
_LEAST_GAINFUL, _LEAST_GAINFUL_DECODED = 96 * 96, 192 * 192


class Renderer(NamedTuple):
    """The computer of one library's plans."""

    by_library: Callable[[Plan], np.ndarray]  # All of a plan's pixels, from the library alone.
    can_check: Callable[[], bool]  # False while someone's patch might change those.

    def is_exact(self, plan: Plan, box: Box | None = None) -> bool:
        """Whether a part of the plan comes out as the library has it."""
        left, top, right, bottom = box = box or (0, 0, *plan.size)
        with scope.libraries_alone():
            if (whole := self.by_library(plan)).shape != (*plan.size[::-1], plan.channels):
                return False
        ours = native.pack(plan.pixels(box), plan.channels)
        return np.array_equal(ours, whole[top:bottom, left:right])

    def render(self, plan: Plan) -> np.ndarray:
        """All of a plan's pixels: the native core's if it can be trusted, else the library's."""
        try:
            if all(map(FastPath.is_on, plan.paths)):
                pixels = plan.pixels((0, 0, *plan.size))
                due = sum(map(FastPath.is_due, plan.paths))  # Each counts its use.
                if not (due and self.can_check()) or self._passes_check(plan, pixels):
                    scope.take(*[path.name for path in plan.paths], gains=_is_large(plan))
                    return pixels
        except Unsupported as error:
            scope.decline(str(error))
        with scope.libraries_alone():
            return self.by_library(plan)

    def _passes_check(self, plan: Plan, pixels: np.ndarray) -> bool:
        """Compare the pixels. If they differ, switch off the path of the earliest wrong step."""
        with scope.libraries_alone():
            if np.array_equal(native.pack(pixels, plan.channels), self.by_library(plan)):
                return True
        while plan.parent is not None and not self.is_exact(plan.parent):
            plan = plan.parent
        inherited = () if plan.parent is None else plan.parent.paths
        for path in [path for path in plan.paths if path not in inherited][-1:] or plan.paths:
            path.switch_off()
        return False


def _is_large(plan: Any) -> bool:
    least = _LEAST_GAINFUL if plan.parent else _LEAST_GAINFUL_DECODED
    while plan is not None and plan.size[0] * plan.size[1] < least:
        plan = plan.parent
    return plan is not None
