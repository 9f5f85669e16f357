"""Pillow operations that the native core does at once, on all of an image's pixels.

Their result is a deferred image again, so a chain of them never passes through Pillow's memory.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from stoker._speedups import deferred, pillow, scope
from stoker._speedups.paths import FastPath
from stoker._speedups.plans import CHANNELS, Stored, array_of


def as_image(pixels: np.ndarray) -> Image.Image:
    return Stored(pixels, ()).replay()


def pixels_of(image: Image.Image, copies: bool = False) -> np.ndarray | None:
    """A deferred image's pixels in C order. With `copies`, also those of one that is loaded."""
    if image.mode not in CHANNELS or "transparency" in image.info:
        return None
    plan = pillow.plan_or_copy(image) if copies else pillow.plan_for(image)
    if plan is None:
        return None
    if type(plan) is Stored:
        return plan.array
    pixels = deferred.packed_pixels(plan)
    deferred.replace_plan(image, Stored(pixels, pillow.PATHS))  # It is often used again.
    return pixels


class Operation:
    """A function of the core, beside the library's that it stands in for.

    Both take the images and then the same settings. `examples` gives such arguments, with arrays
    for the images. `is_costly` says that copying a loaded image out of Pillow is worth it.
    """

    def __init__(
        self,
        name: str,
        ours: Callable[..., np.ndarray],
        theirs: Callable[..., Image.Image],
        examples: Callable[[], Iterable[tuple[Any, ...]]],
        *,
        is_costly: bool = False,
        keeps_info: bool = True,
    ) -> None:
        self.path = FastPath(name, "Pillow", lambda: all(map(self._agrees, examples())))
        self._ours, self._theirs = ours, theirs
        self._is_costly, self._keeps_info = is_costly, keeps_info

    def _agrees(self, example: tuple[Any, ...]) -> bool:
        images = [as_image(one) if isinstance(one, np.ndarray) else one for one in example]
        return np.array_equal(self._ours(*example), array_of(self._theirs(*images)))

    def __call__(self, images: tuple[Image.Image, ...], *settings: Any) -> Any:
        """The library's result, or NotImplemented."""
        arrays: list[np.ndarray] = []
        for image in images:
            if (pixels := pixels_of(image, self._is_costly or bool(arrays))) is None:
                return NotImplemented
            arrays.append(pixels)
        if not self.path.is_on():
            return NotImplemented
        pixels = self._ours(*arrays, *settings)
        parent = images[0] if self._keeps_info else Image.Image()
        result = deferred.derive(parent, Stored(pixels, pillow.PATHS))
        if self.path.is_due():
            with scope.libraries_alone():
                expected = self._theirs(*images, *settings)
                is_alike = (expected.mode, expected.info) == (result.mode, result.info)
                if not (is_alike and np.array_equal(pixels, array_of(expected))):
                    self.path.switch_off()
                    return expected
        scope.take(self.path.name)
        return result
