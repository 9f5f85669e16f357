"""Pillow operations that the native core does at once, on all of an image's pixels.

Their result is a deferred image again, so a chain of them never passes through Pillow's memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from stoker._speedups import deferred, pillow, scope
from stoker._speedups.paths import FastPath
from stoker._speedups.plans import CHANNELS, Computed, Stored, array_of
from stoker._speedups.watches import Calls, Watch


def as_image(pixels: np.ndarray) -> Image.Image:
    return Stored(pixels, ()).replay()


def stored_plan(image: Image.Image, copies: bool = False) -> Stored | None:
    """A deferred image's plan, computed. With `copies`, also one for an image that is loaded."""
    if image.mode not in CHANNELS or "transparency" in image.info:
        return None
    plan = pillow.plan_or_copy(image, True) if copies else pillow.plan_for(image)
    if plan is None or isinstance(plan, Stored):
        return plan
    stored = Computed(deferred.packed_pixels(plan), pillow.PATHS, [plan], _itself, _itself)
    deferred.replace_plan(image, stored)  # It is often used again.
    return stored


def _itself(value: Any) -> Any:
    return value


def _with(function: Callable[..., Any], settings: tuple[Any, ...]) -> Callable[..., Any]:
    return lambda *given: function(*given, *settings)


class Operation:
    """A function of the core, beside the library's that it stands in for.

    Both take the images and then the same settings. `examples` gives such arguments, with arrays
    for the images. `is_costly` says that copying a loaded image out of Pillow is worth it.
    `filler` is the fourth byte of an RGB result, or gives it from the images' and the settings.
    `methods` are any that the library calls without naming them in its code.
    """

    def __init__(
        self,
        name: str,
        ours: Callable[..., np.ndarray],
        theirs: Callable[..., Image.Image],
        examples: Callable[[], Iterable[tuple[Any, ...]]],
        *,
        filler: int | Callable[..., int | None] = 255,
        methods: str = "",
        is_costly: bool = False,
        keeps_info: bool = True,
    ) -> None:
        self.path = FastPath(name, "Pillow", lambda: all(map(self._agrees, examples())))
        self._ours, self._theirs, self._filler = ours, theirs, filler
        self._watch = Watch(Calls((theirs,), (Image.Image,), methods))
        self._is_costly, self._keeps_info = is_costly, keeps_info

    def _agrees(self, example: tuple[Any, ...]) -> bool:
        images = [as_image(one) if isinstance(one, np.ndarray) else one for one in example]
        return np.array_equal(self._ours(*example), array_of(self._theirs(*images)))

    def __call__(self, images: tuple[Image.Image, ...], *settings: Any, filler: Any = None) -> Any:
        """The library's result, or NotImplemented. A `filler` holds for this call alone."""
        plans: list[Stored] = []
        for image in images:
            if (plan := stored_plan(image, self._is_costly or bool(plans))) is None:
                return NotImplemented
            plans.append(plan)
        if not (self._watch.holds() and self.path.is_on()):
            return NotImplemented
        pixels = self._ours(*[plan.array for plan in plans], *settings)
        if filler is None:
            filler = _with(self._filler, settings) if callable(self._filler) else self._filler
        plan = Computed(pixels, pillow.PATHS, plans, _with(self._theirs, settings), filler)
        result = deferred.derive(images[0] if self._keeps_info else Image.Image(), plan)
        if self.path.is_due():
            with scope.libraries_alone():
                expected = self._theirs(*images, *settings)
                is_alike = (expected.mode, expected.info) == (result.mode, result.info)
                if not (is_alike and np.array_equal(pixels, array_of(expected))):
                    self.path.switch_off()
                    return expected
        scope.take(self.path.name)
        return result
