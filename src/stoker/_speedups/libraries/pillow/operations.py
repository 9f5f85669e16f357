"""Pillow operations that the native core does at once, on all of an image's pixels.

Their result is a deferred image again, so a chain of them never passes through Pillow's memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from stoker._speedups.libraries.pillow import deferred, images, rendering
from stoker._speedups.libraries.pillow.rendering import CHANNELS, Computed, array_of, as_image
from stoker._speedups.pixels.plans import Stored
from stoker._speedups.runtime.paths import FastPath
from stoker._speedups.runtime.watches import Calls, CodeWatch


def stored_plan(image: Image.Image, copies: bool = False) -> Stored | None:
    """A deferred image's plan, computed. With `copies`, also one for an image that is loaded."""
    if image.mode not in CHANNELS or "transparency" in image.info:
        return None
    plan = images.plan_or_copy(image, True) if copies else images.plan_for(image)
    if plan is None or isinstance(plan, Stored):
        return plan
    stored = Computed(rendering.packed_pixels(plan), images.PATHS, [plan], _itself, _itself)
    deferred.replace_plan(image, stored)  # It is often used again.
    return stored


def _itself(value: Any) -> Any:
    return value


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
        self._watch = CodeWatch(Calls((theirs,), (Image.Image,), methods))
        self._is_costly, self._keeps_info = is_costly, keeps_info

    def _agrees(self, example: tuple[Any, ...]) -> bool:
        given = [as_image(one) if isinstance(one, np.ndarray) else one for one in example]
        return np.array_equal(self._ours(*example), array_of(self._theirs(*given)))

    def __call__(self, sources: tuple[Any, ...], *settings: Any, filler: Any = None) -> Any:
        """The library's result, or NotImplemented. A `filler` holds for this call alone."""
        plans: list[Stored] = []
        for image in sources:
            if (plan := stored_plan(image, self._is_costly or bool(plans))) is None:
                return NotImplemented
            plans.append(plan)
        if not (self._watch.holds() and self.path.is_on()):
            return NotImplemented
        pixels = self._ours(*[plan.array for plan in plans], *settings)
        rule = self._filler if filler is None else filler
        plan = Computed(pixels, images.PATHS, plans, self._theirs, rule, *settings)
        result = deferred.derive(sources[0] if self._keeps_info else Image.Image(), plan)

        def are_same(ours: Image.Image, theirs: Image.Image) -> bool:
            is_alike = (ours.mode, ours.info) == (theirs.mode, theirs.info)
            return is_alike and np.array_equal(pixels, array_of(theirs))

        return self.path.checked(result, lambda: self._theirs(*sources, *settings), are_same)
