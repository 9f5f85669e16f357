"""Plans: Pillow operations that are noted, and later computed for only the pixels that are kept."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from stoker._speedups import native, pillow_state, scope
from stoker._speedups.paths import FastPath

Box = tuple[int, int, int, int]  # Left, top, right and bottom.
Call = Callable[[Any], Image.Image]
CHANNELS = {"L": 1, "RGB": 3}  # The modes that have plans.


class Unsupported(Exception):
    """The error for a plan that the native core cannot finish. Its argument is the reason."""


class Plan:
    """How to get an image's pixels. A plan never changes, so images can share one."""

    mode: str
    size: tuple[int, int]
    paths: tuple[FastPath, ...]  # That computing it relies on.
    parent: "Plan | None" = None
    steps = 0

    def pixels(self, box: Box) -> np.ndarray:
        """The part in `box`, not to be written to. A grey RGB image may have a single channel."""
        raise NotImplementedError

    def replay(self) -> Image.Image:
        """The whole image as Pillow alone makes it."""
        raise NotImplementedError

    def filler(self) -> int | None:
        """The fourth byte that Pillow would keep with each RGB pixel; None if it varies."""
        return 255

    def remake(self) -> Image.Image:
        """Where that varies, the image after Pillow has done the last step."""
        raise NotImplementedError


class Stored(Plan):
    """Pixels that are at hand, in an array in C order that nobody writes to."""

    def __init__(self, array: np.ndarray, paths: tuple[FastPath, ...]) -> None:
        height, width, channels = array.shape
        self.mode, self.size, self.paths = "L" if channels == 1 else "RGB", (width, height), paths
        self.array = array

    def pixels(self, box: Box) -> np.ndarray:
        return self.array[box[1] : box[3], box[0] : box[2]]

    def replay(self) -> Image.Image:
        return Image.frombytes(self.mode, self.size, self.array.tobytes())


class Copied(Stored):
    """The pixels of an image that Pillow has loaded."""

    def __init__(self, image: Image.Image, paths: tuple[FastPath, ...]) -> None:
        self._image = Image.Image()._new(image.im.copy())
        super().__init__(array_of(self._image), paths)

    def filler(self) -> int | None:
        fillers = self._image.tobytes("raw", "RGBX")[3::4]
        return fillers[0] if fillers.count(fillers[0]) == len(fillers) else None

    def remake(self) -> Image.Image:
        return self._image


class Computed(Stored):
    """What `call` would make of some images. `rule` gives its fourth byte from theirs."""

    def __init__(
        self,
        array: np.ndarray,
        paths: tuple[FastPath, ...],
        sources: Sequence[Plan],
        call: Callable[..., Image.Image],
        rule: int | Callable[..., int | None],
    ) -> None:
        super().__init__(array, paths)
        self._sources = sources if callable(rule) else ()
        self._call = call
        self._rule: int | Callable[..., int | None] | None = rule
        self._image: Image.Image | None = None
        self.steps = max((source.steps + 1 for source in self._sources), default=0)

    def filler(self) -> int | None:
        if callable(rule := self._rule):
            fillers = [source.filler() for source in self._sources]
            rule = self._rule = None if None in fillers else rule(*fillers)
        return rule

    def remake(self) -> Image.Image:
        if self._image is None:
            self._image = _by_pillow(self._call, self._sources)
        return self._image


class Step(Plan):
    """The result of `call` on the parent's image. As it stands, only the mode may differ."""

    parent: Plan

    def __init__(self, parent: Plan, call: Call, mode: str, size: tuple[int, int]) -> None:
        self.parent, self.mode, self.size, self.paths = parent, mode, size, parent.paths
        self.steps = parent.steps + 1
        self._call = call

    def pixels(self, box: Box) -> np.ndarray:
        return self.parent.pixels(box)

    def replay(self) -> Image.Image:
        return self._call(self.parent.replay())

    def filler(self) -> int | None:
        return self.parent.filler() if self.parent.mode == "RGB" else 255

    def remake(self) -> Image.Image:
        return _by_pillow(self._call, [self.parent])


class Cropped(Step):
    """A box of the parent. What lies outside the parent has the colour `fill`."""

    def __init__(self, parent: Plan, call: Call, box: Box, fill: tuple[int, ...] = (0,)) -> None:
        super().__init__(parent, call, parent.mode, (box[2] - box[0], box[3] - box[1]))
        self._corner = box[:2]
        self._fill = fill

    def pixels(self, box: Box) -> np.ndarray:
        (x, y), (width, height) = self._corner, self.parent.size
        left, top, right, bottom = wanted = box[0] + x, box[1] + y, box[2] + x, box[3] + y
        if left >= 0 and top >= 0 and right <= width and bottom <= height:
            return self.parent.pixels(wanted)
        padded = np.zeros((bottom - top, right - left, CHANNELS[self.mode]), np.uint8)
        if any(self._fill):
            padded[:] = self._fill
        x0, y0, x1, y1 = inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if x0 < x1 and y0 < y1:
            padded[y0 - top : y1 - top, x0 - left : x1 - left] = self.parent.pixels(inside)
        return padded

    def filler(self) -> int | None:
        (x, y), inner = self._corner, super().filler()
        box = x, y, x + self.size[0], y + self.size[1]
        outer = 255 if len(self._fill) == 3 else 0
        return inner if inner == outer or _contains((0, 0, *self.parent.size), box) else None


class Padded(Step):
    """The parent with a border of its own pixels, as a mode of `np.pad` chooses them."""

    def __init__(self, parent: Plan, border: Box, mode: Any) -> None:
        left, top, right, bottom = border
        self._columns = _padded_places(parent.size[0], left, right, mode)
        self._rows = _padded_places(parent.size[1], top, bottom, mode)

        def pad(image: Image.Image) -> Image.Image:
            widths = (top, bottom), (left, right), (0, 0)
            return Stored(np.pad(array_of(image), widths, mode), ()).replay()

        super().__init__(parent, pad, parent.mode, (len(self._columns), len(self._rows)))

    def pixels(self, box: Box) -> np.ndarray:
        whole = self.parent.pixels((0, 0, *self.parent.size))
        rows, columns = self._rows[box[1] : box[3]], self._columns[box[0] : box[2]]
        return whole.take(rows, 0).take(columns, 1)

    def filler(self) -> int:
        return 255


@functools.lru_cache(maxsize=256)
def _padded_places(length: int, before: int, after: int, mode: Any) -> np.ndarray:
    return np.pad(np.arange(length), (before, after), mode)


# Whether each of Pillow's methods reverses the parent's columns, reverses its rows, and swaps them.
TRANSPOSITIONS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (True, False, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True, False),
    Image.Transpose.ROTATE_90: (True, False, True),
    Image.Transpose.ROTATE_180: (True, True, False),
    Image.Transpose.ROTATE_270: (False, True, True),
    Image.Transpose.TRANSPOSE: (False, False, True),
    Image.Transpose.TRANSVERSE: (True, True, True),
}


class Transposed(Step):
    """The parent, flipped or turned by right angles."""

    def __init__(self, parent: Plan, call: Call, method: Image.Transpose) -> None:
        self._moves = TRANSPOSITIONS[method]
        size = parent.size[::-1] if self._moves[2] else parent.size
        super().__init__(parent, call, parent.mode, size)

    def pixels(self, box: Box) -> np.ndarray:
        mirrors, flips, swaps = self._moves
        left, top, right, bottom = (box[1], box[0], box[3], box[2]) if swaps else box
        width, height = self.parent.size
        if mirrors:
            left, right = width - right, width - left
        if flips:
            top, bottom = height - bottom, height - top
        pixels = self.parent.pixels((left, top, right, bottom))
        pixels = pixels[:: -1 if flips else 1, :: -1 if mirrors else 1]
        return pixels.swapaxes(0, 1) if swaps else pixels


class Costly(Plan):
    """A plan that keeps its result. Asked for a second part, it computes the whole."""

    _kept: tuple[Box, np.ndarray] | None = None
    _is_reused = False  # On the class: whether the last of its kind was asked twice.

    def compute(self, box: Box) -> np.ndarray:
        raise NotImplementedError

    def pixels(self, box: Box) -> np.ndarray:
        kind, kept = type(self), self._kept
        expects_more, kind._is_reused = kind._is_reused or kept is not None, kept is not None
        if kept is None or not _contains(kept[0], box):
            held = (0, 0, *self.size) if expects_more else box
            kept = self._kept = held, self.compute(held)
        (left, top, _, _), pixels = kept
        return pixels[box[1] - top : box[3] - top, box[0] - left : box[2] - left]


def _contains(outer: Box, box: Box) -> bool:
    return outer[0] <= box[0] and outer[1] <= box[1] and outer[2] >= box[2] and outer[3] >= box[3]


def array_of(image: Image.Image) -> np.ndarray:
    """A copy of the pixels of an image in one of the modes that have plans."""
    shape = image.height, image.width, CHANNELS[image.mode]
    return np.frombuffer(image.tobytes(), np.uint8).reshape(shape)


def noise(channels: int, height: int = 23, width: int = 37, seed: int = 0) -> np.ndarray:
    """Made-up pixels for a self-test."""
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), dtype=np.uint8)


def is_exact(plan: Plan, box: Box | None = None) -> bool:
    """Whether a part of the plan comes out as Pillow has it."""
    left, top, right, bottom = box = box or (0, 0, *plan.size)
    with scope.libraries_alone():
        image = plan.replay()
        if (image.mode, image.size) != (plan.mode, plan.size):
            return False
        ours = native.pack(plan.pixels(box), CHANNELS[plan.mode])
        return np.array_equal(ours, array_of(image)[top:bottom, left:right])


def render(plan: Plan) -> np.ndarray:
    """All of a plan's pixels: from the native core if that can be trusted, else from Pillow."""
    whole = (0, 0, *plan.size)
    try:
        if all(map(FastPath.is_on, plan.paths)):
            pixels = plan.pixels(whole)
            due = sum(map(FastPath.is_due, plan.paths))  # Each counts its use.
            if not (due and pillow_state.is_unpatched()) or _passes_check(plan, pixels):
                scope.take(*[path.name for path in plan.paths])
                return pixels
    except Unsupported as error:
        scope.decline(str(error))
    with scope.libraries_alone():
        return array_of(plan.replay())


def core_of(plan: Plan) -> Any:
    """A plan's pixels as Pillow keeps them. It calls C, since Python code may be patched by now."""
    core: Any = Image.core
    if (filler := plan.filler() if plan.mode == "RGB" else 255) is None:
        return plan.remake().im.copy()
    mode, box = plan.mode if filler == 255 else "RGBX", (0, 0, *plan.size)
    pixels, decoder = core.new(mode, plan.size), core.raw_decoder(mode, plan.mode)
    decoder.setimage(pixels, box)
    decoder.decode(native.pack(render(plan), CHANNELS[plan.mode]).data.cast("B"))
    if filler == 255:
        return pixels
    pixels.fillband(3, filler)
    (result := core.new("RGB", plan.size)).paste(pixels, box)
    return result


def _by_pillow(call: Callable[..., Image.Image], sources: Sequence[Plan]) -> Image.Image:
    images = [Image.Image()._new(core_of(source)) for source in sources]
    with scope.libraries_alone():
        return call(*images)


def _passes_check(plan: Plan, pixels: np.ndarray) -> bool:
    with scope.libraries_alone():
        expected = array_of(plan.replay())
    if np.array_equal(native.pack(pixels, CHANNELS[plan.mode]), expected):
        return True
    for path in _suspects(plan):
        path.switch_off()
    return False


def _suspects(plan: Plan) -> tuple[FastPath, ...]:
    """The paths behind the earliest step that is wrong, given that `plan` is."""
    while plan.parent is not None and not is_exact(plan.parent):
        plan = plan.parent
    inherited = () if plan.parent is None else plan.parent.paths
    return tuple(path for path in plan.paths if path not in inherited)[-1:] or plan.paths
