"""From a plan to a Pillow image, by the native core or by Pillow alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from stoker._native import native
from stoker._speedups.libraries.pillow.state import is_unpatched
from stoker._speedups.pixels.checks import Renderer
from stoker._speedups.pixels.plans import Call, Cropped, Padded, Plan, Stored, contains
from stoker._speedups.pixels.resize import Reduced, Resized
from stoker._speedups.runtime import scope

CHANNELS = {"L": 1, "RGB": 3}  # The modes on which every step works. Others are only moved.
MODES = {count: mode for mode, count in CHANNELS.items()}
Rule = int | None | Callable[..., int | None]


class Computed(Stored):
    """What `make` would make of some plans' images. `rule` is its filler, or gives it from theirs.

    Its array is in C order. The filler is the fourth byte that Pillow keeps with each RGB
    pixel, or None if that varies.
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
    if isinstance(plan, Reduced | Resized):
        return 0 if isinstance(plan, Resized) else None
    if plan.parent is None or plan.parent.channels != 3 or isinstance(plan, Padded):
        return 255
    inner = _filler(plan.parent)
    if isinstance(plan, Cropped) and not contains((0, 0, *plan.parent.size), plan.box):
        return inner if inner == (255 if len(plan.fill) == 3 else 0) else None
    return inner


def array_of(image: Image.Image) -> np.ndarray:
    """A copy of an image's pixels, with a channel for each of their bytes."""
    data = image.tobytes("raw", "L") if image.mode == "1" else image.tobytes()
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, -1)


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.frombytes(MODES[pixels.shape[2]], pixels.shape[1::-1], pixels.tobytes())


def replay(plan: Plan) -> Any:
    """The whole image as Pillow alone makes it."""
    if plan.parent is not None:
        return plan.call(replay(plan.parent))
    if plan.blank is None:
        return plan.call() if plan.call else as_image(plan.pixels((0, 0, *plan.size)))
    pixels = array_of(plan.call()) if plan.call else plan.pixels((0, 0, *plan.size))
    return Image.Image()._new(core_like(plan.blank, pixels))


def core_like(blank: Any, pixels: np.ndarray) -> Any:
    """Pixels as Pillow keeps them, with the mode and any palette of the single pixel `blank`."""
    core = blank.crop((0, 0, *pixels.shape[1::-1]))
    return _filled(core, "1;8" if blank.mode == "1" else blank.mode, np.ascontiguousarray(pixels))


def _filled(core: Any, raw_mode: str, pixels: np.ndarray) -> Any:
    decoder = Image.core.raw_decoder(core.mode, raw_mode)
    decoder.setimage(core, (0, 0, *core.size))
    decoder.decode(pixels.data.cast("B"))
    return core


_RENDERER = Renderer(lambda plan: array_of(replay(plan)), is_unpatched)
render, is_exact = _RENDERER.render, _RENDERER.is_exact


def packed_pixels(plan: Plan) -> np.ndarray:
    return native.pack(render(plan), plan.channels)


def core_of(plan: Plan) -> Any:
    """A plan's pixels as Pillow keeps them. It calls C, since Python code may be patched by now."""
    core: Any = Image.core
    if plan.blank is not None:
        return core_like(plan.blank, packed_pixels(plan))
    if (filler := _filler(plan) if plan.channels == 3 else 255) is None:  # Pillow does one step.
        made = plan.remake() if isinstance(plan, Computed) else _by_pillow(plan.call, [plan.parent])
        return made.im.copy()
    mode, box = MODES[plan.channels] if filler == 255 else "RGBX", (0, 0, *plan.size)
    pixels = _filled(core.new(mode, plan.size), MODES[plan.channels], packed_pixels(plan))
    if filler == 255:
        return pixels
    pixels.fillband(3, filler)
    (result := core.new("RGB", plan.size)).paste(pixels, box)
    return result


def _by_pillow(call: Call, sources: Sequence[Any], *more: Any) -> Any:
    images = [Image.Image()._new(core_of(source)) for source in sources]
    with scope.libraries_alone():
        return call(*images, *more)
