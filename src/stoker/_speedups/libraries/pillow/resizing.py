"""The hooks on Pillow's `resize`, `reduce` and `thumbnail`. Each notes its work in a plan."""

import functools
import numbers
import types
from typing import Any

import numpy as np
from PIL import Image

from stoker._speedups.libraries.pillow import deferred, images, png, resize
from stoker._speedups.libraries.pillow.images import are_numbers, is_usual
from stoker._speedups.libraries.pillow.rendering import CHANNELS, is_exact
from stoker._speedups.libraries.pillow.state import is_plain
from stoker._speedups.pixels.plans import Picked, Plan, Stored, noise
from stoker._speedups.pixels.resize import RADII, Area, Reduced
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath

_MOST_FACTOR = 255  # Beyond it, the sums of `reduce` would overflow.
_MOST_NUMBERED = 65_535  # Pixels in a line of 16 bits.


def resized(plan: Plan, size: tuple[int, int], resample: int) -> Plan:
    call = functools.partial(_RESIZE, size=size, resample=resample)
    whole = 0, 0, *plan.size
    return plan if size == plan.size else resize.resized(plan, call, size, resample, whole)


def _resize(self: Image.Image, size: Any, resample: Any, box: Any, reducing_gap: Any) -> Any:
    chosen: Any = Image.Resampling.BICUBIC if resample is None else resample
    if type(chosen) not in (int, Image.Resampling) or not (
        chosen in RADII or chosen == Image.Resampling.NEAREST
    ):
        return scope.decline("resize with an unusual filter")
    if not are_numbers(size, 2, np.integer) or not is_usual(size := (int(size[0]), int(size[1]))):
        return NotImplemented
    if reducing_gap is not None and not (type(reducing_gap) in (int, float) and reducing_gap >= 1):
        return NotImplemented
    if size == self.size and (box is None or box == (0, 0, *size)):
        return NotImplemented  # Pillow calls `copy`.
    area = (0, 0, *self.size) if box is None else _area(box, self.size, size)
    # Some versions of Pillow resize very tall images in two calls.
    if area is None or self.height > 100 * self.width:
        return scope.decline("resize of an unusual box")
    call = functools.partial(_RESIZE, size=size, resample=resample, box=box and tuple(box))
    if chosen == Image.Resampling.NEAREST or self.mode in ("1", "P"):
        return _nearest(self, call, size, area)
    if not (is_plain(self) and images.can_defer() and resize.RESIZE.is_on()):
        return NotImplemented
    if (plan := images.plan_or_copy(self)) is None:
        return NotImplemented
    if reducing_gap is not None:
        left, top, right, bottom = box = box or (0, 0, *self.size)
        across = int((right - left) / size[0] / reducing_gap) or 1
        down = int((bottom - top) / size[1] / reducing_gap) or 1
        if across > 1 or down > 1:
            x, y, _, _ = safe = self._get_safe_box(size, chosen, box)
            box = (left - x) / across, (top - y) / down, (right - x) / across, (bottom - y) / down
            reduced = deferred.derive(self, plan).reduce((across, down), safe)
            return reduced.resize(size, chosen, box)
    return deferred.derive(self, resize.resized(plan, call, size, chosen, area))


def _area(box: Any, source: tuple[int, int], size: tuple[int, int]) -> Any:
    """A box as Pillow's C code sees it; None if it is invalid, or amounts to a crop."""
    if not are_numbers(box, 4, numbers.Real) or not all(0 <= edge <= max(source) for edge in box):
        return None
    left, top, right, bottom = area = tuple(np.array(box, np.float64).astype(np.float32).tolist())
    is_valid = left < right <= source[0] and top < bottom <= source[1]
    is_crop = abs(right - left - size[0]) < 0.5 and abs(bottom - top - size[1]) < 0.5
    return area if is_valid and not is_crop else None


def _nearest(image: Image.Image, call: Any, size: tuple[int, int], area: Area) -> Any:
    if max(image.size) > _MOST_NUMBERED or (plan := images.plan_for(image)) is None:
        return NotImplemented
    mode = "I;16" if image.mode == "I;16" else "I"  # Pillow has other arithmetic for the first.
    columns, rows = (_places(mode, image.size[n], size[n], *area[n::2]) for n in (0, 1))
    if min(columns.min(), rows.min()) < 0 or not NEAREST.is_on():
        return NotImplemented
    picked = Picked(plan, call, columns, rows)
    picked.paths = (*plan.paths, NEAREST)
    return deferred.derive(image, picked)


@functools.lru_cache(maxsize=256)
def _places(mode: str, length: int, count: int, start: float, end: float) -> np.ndarray:
    """Where Pillow takes each pixel from, as it shows on a numbered line. -1 is nowhere."""
    dtype = "<u2" if mode == "I;16" else "=i4"
    with scope.libraries_alone():
        line = Image.frombytes(mode, (length, 1), np.arange(1, length + 1, dtype=dtype).tobytes())
        taken = line.resize((count, 1), Image.Resampling.NEAREST, (start, 0, end, 1)).tobytes()
    return np.frombuffer(taken, dtype).astype(np.intp) - 1


def _reduced(plan: Plan, factors: tuple[int, int]) -> Plan:
    made = Reduced(plan, functools.partial(_REDUCE, factor=factors), *factors)
    made.paths = (*plan.paths, REDUCE)
    return made


def _reduce(self: Image.Image, factor: Any, box: Any) -> Any:
    factors: Any = (factor, factor) if type(factor) is int else factor
    box = (0, 0, *self.size) if box is None else box
    if not (are_numbers(factors, 2) and are_numbers(box, 4)) or self.mode not in CHANNELS:
        return NotImplemented
    if not (0 <= box[0] < box[2] <= self.width and 0 <= box[1] < box[3] <= self.height):
        return NotImplemented
    if min(factors) < 1 or not 1 < max(factors) <= _MOST_FACTOR or not is_usual(self.size):
        return NotImplemented
    if (plan := images.plan_for(self)) is None or not REDUCE.is_on():
        return NotImplemented
    return deferred.derive(self, _reduced(images.cropped(plan, tuple(box)), tuple(factors)))


def _thumbnail(self: Image.Image, size: Any, resample: Any, reducing_gap: Any) -> Any:
    """Pillow's own code, on a stand-in that takes the smaller image without computing it."""
    if not ((deferred.plan_of(self) or png.is_unloaded(self)) and is_plain(self)):
        return NotImplemented
    made = []

    def shrink(*arguments: Any, **options: Any) -> Any:
        made.append(self.resize(*arguments, **options))
        return types.SimpleNamespace(im=self)

    given = {"size": self.size, "width": self.width, "height": self.height, "draft": self.draft}
    stand_in = types.SimpleNamespace(**given, load=lambda: images.plan_for(self), resize=shrink)
    _THUMBNAIL(stand_in, size, resample, reducing_gap)
    for image in made:
        if (plan := deferred.plan_of(image)) is None:
            self.im = image.im
        else:
            deferred.defer(self, plan)
        self._size, self.readonly = image.size, 0
    return None


def _test_reduce() -> bool:
    cases = (3, (2, 2)), (3, (3, 3)), (1, (5, 5)), (3, (1, 3)), (1, (7, 2))
    return all(is_exact(_reduced(Stored(noise(count)), factors)) for count, factors in cases)


NEAREST = FastPath("nearest", "Pillow")  # It asks Pillow itself which pixels to take.
REDUCE = FastPath("reduce", "Pillow", _test_reduce)
_RESIZE = hooks.hook(Image, "Image.resize", _resize)
_REDUCE = hooks.hook(Image, "Image.reduce", _reduce)
_THUMBNAIL = hooks.hook(Image, "Image.thumbnail", _thumbnail)
CAN_REPLAY = images.CAN_REPLAY and _RESIZE is not None  # Else one had been replaced.
