"""From a plan to a Pillow image, by the native core or by Pillow alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from stoker._native import native
from stoker._speedups.libraries.pillow.state import is_unpatched
from stoker._speedups.pixels.checks import Renderer
from stoker._speedups.pixels.plans import Call, Cropped, Padded, Plan, Stored, contains
from stoker._speedups.pixels.resize import Resized
from stoker._speedups.runtime import scope

CHANNELS = {"L": 1, "RGB": 3}  # The modes that have plans.
MODES = {count: mode for mode, count in CHANNELS.items()}
Rule = int | None | Callable[..., int | None]


class Computed(Stored):
    """What `make` would make of some plans' images. `rule` is its filler, or gives it from theirs.

    The filler is the fourth byte that Pillow keeps with each RGB pixel, or None if that varies.
    """

    def __init__(
        self, array: Any, paths: Any, sources: Sequence[Plan], make: Call, rule: Rule, *more: Any
    ) -> None:
        super().__init__(array, paths)
        self._sources, self._make, self._rule = sources if callable(rule) else (), make, rule
        self._more = more  # Further arguments of both `make` and `rule`.
        self._image: Image.Image | None = None
        self.steps = max((source.steps + 1 for source in self._sources), default=0)

    def filler(self) -> int | None:
        if callable(rule := self._rule):
            fillers = list(map(_filler, self._sources))
            rule = self._rule = None if None in fillers else rule(*fillers, *self._more)
        return rule

    def remake(self) -> Image.Image:
        if self._image is None:
            self._image = _by_pillow(self._make, self._sources, *self._more)
        return self._image


def copied(image: Image.Image, paths: Any) -> Computed:
    """The plan of an image that Pillow has loaded, with whatever filler it has."""
    copy = Image.Image()._new(image.im.copy())

    def filler() -> int | None:
        fillers = copy.tobytes("raw", "RGBX")[3::4]
        return fillers[0] if fillers.count(fillers[0]) == len(fillers) else None

    return Computed(array_of(copy), paths, (), lambda: copy, filler)


def _filler(plan: Plan) -> int | None:
    if isinstance(plan, Computed):
        return plan.filler()
    if plan.parent is None or plan.parent.channels == 1 or isinstance(plan, Padded | Resized):
        return 0 if isinstance(plan, Resized) else 255
    inner = _filler(plan.parent)
    if isinstance(plan, Cropped) and not contains((0, 0, *plan.parent.size), plan.box):
        return inner if inner == (255 if len(plan.fill) == 3 else 0) else None
    return inner


def array_of(image: Image.Image) -> np.ndarray:
    """A copy of the pixels of an image in one of the modes that have plans."""
    shape = image.height, image.width, CHANNELS[image.mode]
    return np.frombuffer(image.tobytes(), np.uint8).reshape(shape)


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.frombytes(MODES[pixels.shape[2]], pixels.shape[1::-1], pixels.tobytes())


def replay(plan: Plan) -> Any:
    """The whole image as Pillow alone makes it."""
    if plan.parent is not None:
        return plan.call(replay(plan.parent))
    return plan.call() if plan.call else as_image(plan.pixels((0, 0, *plan.size)))


_RENDERER = Renderer(lambda plan: array_of(replay(plan)), is_unpatched)
render, is_exact = _RENDERER.render, _RENDERER.is_exact


def packed_pixels(plan: Plan) -> np.ndarray:
    return native.pack(render(plan), plan.channels)


def core_of(plan: Plan) -> Any:
    """A plan's pixels as Pillow keeps them. It calls C, since Python code may be patched by now."""
    core: Any = Image.core
    if (filler := _filler(plan) if plan.channels == 3 else 255) is None:  # Pillow does one step.
        made = plan.remake() if isinstance(plan, Computed) else _by_pillow(plan.call, [plan.parent])
        return made.im.copy()
    mode, box = MODES[plan.channels] if filler == 255 else "RGBX", (0, 0, *plan.size)
    pixels, decoder = core.new(mode, plan.size), core.raw_decoder(mode, MODES[plan.channels])
    decoder.setimage(pixels, box)
    decoder.decode(packed_pixels(plan).data.cast("B"))
    if filler == 255:
        return pixels
    pixels.fillband(3, filler)
    (result := core.new("RGB", plan.size)).paste(pixels, box)
    return result


def _by_pillow(call: Call, sources: Sequence[Any], *more: Any) -> Any:
    images = [Image.Image()._new(core_of(source)) for source in sources]
    with scope.libraries_alone():
        return call(*images, *more)
