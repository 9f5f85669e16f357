"""The hooks on Pillow. Each notes its operation in a plan, or leaves the call to Pillow.

A hook acts only on arguments for which Pillow would neither raise nor warn.
"""

import dis
import functools
import numbers
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from stoker._speedups import deferred, hooks, jpeg, native, scope
from stoker._speedups.paths import FastPath, switched_off
from stoker._speedups.pillow_state import PLAIN_IMAGES, is_plain
from stoker._speedups.plans import (
    CHANNELS,
    TRANSPOSITIONS,
    Box,
    Computed,
    Copied,
    Cropped,
    Plan,
    Step,
    Stored,
    Transposed,
    array_of,
    core_of,
    is_exact,
    noise,
)
from stoker._speedups.resize import RADII, RESIZE, Resized

_MOST_SIDE = 1 << 20  # Far below where Pillow's integers and float32 coordinates give out.
_MOST_STEPS = 64  # Of a plan, which is computed by recursion.
_INTEGER = frozenset({int})
_NO_CORE = (
    "stoker's native core is missing, so images load at Pillow's own speed. Install stoker again "
    "with a C compiler at hand; `pip install --verbose` shows why the build failed."
)


def _self_test() -> bool:
    pixels = noise(3, 5, 7)
    grey, colour = Stored(pixels[:, :, :1].copy(), ()), Stored(pixels, ())
    plans = [
        Step(grey, functools.partial(Image.Image.convert, mode="RGB"), "RGB", grey.size),
        Cropped(colour, functools.partial(Image.Image.crop, box=(-1, 2, 5, 9)), (-1, 2, 5, 9)),
        Cropped(grey, functools.partial(ImageOps.expand, border=2, fill=9), (-2, -2, 9, 7), (9,)),
        *(
            Transposed(colour, functools.partial(Image.Image.transpose, method=method), method)
            for method in TRANSPOSITIONS
        ),
    ]
    blank = Computed(pixels, (), (), Image.Image.copy, 0)
    made = (array_of(Image.Image()._new(core_of(plan))) for plan in (colour, blank))
    is_kept = all(np.array_equal(array, pixels) for array in made)
    return deferred.is_possible() and is_kept and all(map(is_exact, plans))


DEFERRED = FastPath("deferred image", "Pillow", _self_test)
PATHS = (DEFERRED,)
# From one mode to another, added by the modules that compute them. A function takes only one hook.
CONVERSIONS: dict[tuple[str, str], Callable[[Image.Image], Any]] = {}


def can_defer() -> bool:
    if native.core() is None:
        switched_off.setdefault("native core", _NO_CORE)
        scope.decline("the native core is missing")
        return False
    return DEFERRED.is_on()


def plan_for(image: Image.Image) -> Plan | None:
    """The plan of a deferred image. An opened JPEG file becomes one, in place of being loaded."""
    if (plan := deferred.plan_of(image)) is not None:
        return plan if plan.steps < _MOST_STEPS and is_plain(image) else None
    if not (jpeg.is_unloaded(image) and is_plain(image) and can_defer()):
        return None
    if (plan := jpeg.read(image, PATHS)) is not None:
        deferred.defer(image, plan)
    return plan


def plan_or_copy(image: Image.Image, keeps_filler: bool = False) -> Plan | None:
    """A plan for any image of a suitable mode; if need be, of a copy of its pixels."""
    if (plan := plan_for(image)) is not None:
        return plan
    mode, size = image.mode, image.size
    if mode not in CHANNELS:
        scope.decline(f"image of mode {mode}")
    elif is_usual(size) and is_plain(image) and can_defer():
        with scope.libraries_alone():
            image.load()
            if (image.mode, image.size) == (mode, size):  # A few formats settle them only now.
                return Copied(image, PATHS) if keeps_filler else Stored(array_of(image), PATHS)
    return None


def is_usual(size: Any) -> bool:
    """Whether Pillow makes an image of this size without a warning, and exactly."""
    width, height = size
    limit = Image.MAX_IMAGE_PIXELS
    in_range = 0 < width <= _MOST_SIDE and 0 < height <= _MOST_SIDE
    return bool(in_range and (limit is None or width * height <= limit))


def are_integers(values: Any, count: int) -> bool:
    is_sequence = type(values) in (tuple, list) and len(values) == count
    return is_sequence and _INTEGER.issuperset(map(type, values))


def _are(values: Any, count: int, kind: type) -> bool:
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    return all(type(value) is int or isinstance(value, kind) for value in values)


def colour_of(mode: str, fill: Any) -> tuple[int, ...] | None:
    """A fill colour as one byte for all channels, or one for each; None if it is anything else."""
    # For RGB, Pillow reads a lone number as three packed bytes.
    colour = (fill,) if type(fill) is int and (mode == "L" or not fill) else fill
    if type(colour) is not tuple or not all(type(n) is int and 0 <= n <= 255 for n in colour):
        return None
    return (
        colour if mode in CHANNELS and (colour is not fill or len(fill) == CHANNELS[mode]) else None
    )


def cropped(plan: Plan, box: Box) -> Plan:
    return Cropped(plan, functools.partial(_CROP, box=box), box)


def transposed(plan: Plan, method: Any) -> Plan:
    return Transposed(plan, functools.partial(_TRANSPOSE, method=method), method)


def resized(plan: Plan, size: tuple[int, int], resample: int) -> Plan:
    call = functools.partial(_RESIZE, size=size, resample=resample)
    return plan if size == plan.size else Resized(plan, call, size, resample, (0, 0, *plan.size))


def expanded(plan: Plan, border: Box, colour: tuple[int, ...]) -> Plan:
    """With a border at the left, top, right and bottom. `colour` has a value for each channel."""
    box = -border[0], -border[1], plan.size[0] + border[2], plan.size[1] + border[3]
    return Cropped(plan, functools.partial(_EXPAND, border=border, fill=colour), box, colour)


@functools.lru_cache(maxsize=256)
def _drops_result(code: types.CodeType, offset: int) -> bool:
    """Whether the call at `offset` is a statement of its own."""
    later = (each for each in dis.get_instructions(code) if each.offset > offset)
    return next(later).opname == "POP_TOP"


def _load(self: Image.Image) -> Any:
    """`load()` returns access to the pixels. Who calls it only tells which kind is quicker."""
    caller = sys._getframe(2)
    if caller.f_globals is vars(Image):  # Pillow's own methods go on to use the pixels.
        return NotImplemented
    if deferred.plan_of(self) is None and not jpeg.is_unloaded(self):
        return NotImplemented
    is_deferred = _drops_result(caller.f_code, caller.f_lasti) and plan_for(self) is not None
    return deferred.Access(self) if is_deferred else NotImplemented


def _copy(self: Image.Image) -> Any:
    plan = plan_for(self)
    return NotImplemented if plan is None else deferred.derive(self, plan)


def _convert(self: Image.Image, mode: Any) -> Any:
    if type(mode) is str and (conversion := CONVERSIONS.get((self.mode, mode))):
        return conversion(self)
    is_simple = type(mode) is str and mode in ("RGB", self.mode) and "transparency" not in self.info
    if not is_simple or (plan := plan_for(self)) is None:
        return NotImplemented
    if mode != plan.mode:
        plan = Step(plan, functools.partial(_CONVERT, mode=mode), mode, plan.size)
    return deferred.derive(self, plan)


def _crop(self: Image.Image, box: Any) -> Any:
    if not _are(box, 4, numbers.Real) or not all(abs(edge) <= _MOST_SIDE for edge in box):
        return NotImplemented
    left, top, right, bottom = [int(round(edge)) for edge in box]  # noqa: RUF046 (numpy's are not)
    if not is_usual((right - left, bottom - top)) or (plan := plan_for(self)) is None:
        return NotImplemented
    call = functools.partial(_CROP, box=tuple(box))
    return deferred.derive(self, Cropped(plan, call, (left, top, right, bottom)))


def _transpose(self: Image.Image, method: Any) -> Any:
    if (
        not isinstance(method, int)
        or method not in TRANSPOSITIONS
        or (plan := plan_for(self)) is None
    ):
        return NotImplemented
    return deferred.derive(self, transposed(plan, method))


def _resize(self: Image.Image, size: Any, resample: Any, box: Any, reducing_gap: Any) -> Any:
    chosen = Image.Resampling.BICUBIC if resample is None else resample
    if not isinstance(chosen, int) or chosen not in RADII:
        return scope.decline("resize with another filter than bilinear, bicubic, Lanczos or box")
    if reducing_gap is not None:
        return scope.decline("resize with a reducing_gap")
    if not _are(size, 2, np.integer) or not is_usual(size := (int(size[0]), int(size[1]))):
        return NotImplemented
    if box is None and size == self.size:
        return NotImplemented  # Pillow calls `copy`.
    area = (0, 0, *self.size) if box is None else _area(box, self.size, size)
    # Some versions of Pillow resize very tall images in two calls.
    if area is None or self.height > 100 * self.width:
        return scope.decline("resize of an unusual box")
    if not (is_plain(self) and can_defer() and RESIZE.is_on()):
        return NotImplemented
    if (plan := plan_or_copy(self)) is None:
        return NotImplemented
    call = functools.partial(_RESIZE, size=size, resample=resample, box=box and tuple(box))
    return deferred.derive(self, Resized(plan, call, size, chosen, area))


def _area(box: Any, source: tuple[int, int], size: tuple[int, int]) -> Any:
    """A box as Pillow's C code sees it; None if it is invalid, or amounts to a crop."""
    if not _are(box, 4, numbers.Real) or not all(0 <= edge <= _MOST_SIDE for edge in box):
        return None
    left, top, right, bottom = area = tuple(np.array(box, np.float64).astype(np.float32).tolist())
    is_valid = left < right <= source[0] and top < bottom <= source[1]
    is_crop = abs(right - left - size[0]) < 0.5 and abs(bottom - top - size[1]) < 0.5
    return area if is_valid and not is_crop else None


def _tobytes(self: Image.Image) -> Any:
    plan = plan_for(self)
    return NotImplemented if plan is None else deferred.packed_pixels(plan).tobytes()


def _fromarray(obj: Any) -> Any:
    """Only for RGB: a grey image shares its array's memory."""
    if type(obj) is not np.ndarray or obj.shape[2:] != (3,) or obj.dtype != np.uint8:
        return NotImplemented
    if not is_usual(obj.shape[:2]) or not (PLAIN_IMAGES.holds() and can_defer()):
        return NotImplemented
    return deferred.derive(Image.Image(), Stored(obj.copy(), PATHS))


def _expand(image: Any, border: Any, fill: Any) -> Any:
    if not isinstance(image, Image.Image) or image.palette or "transparency" in image.info:
        return NotImplemented
    if type(border) is int:
        border = (border, border)
    if type(border) is not tuple or not (_are(border, 2, int) or _are(border, 4, int)):
        return NotImplemented
    left, top, right, bottom = (border * 2)[:4]
    box = -left, -top, image.width + right, image.height + bottom
    if (colour := colour_of(image.mode, fill)) is None:
        return NotImplemented
    if min(border) < 0 or not is_usual((box[2] + left, box[3] + top)):
        return NotImplemented
    if (plan := plan_for(image)) is None:
        return NotImplemented
    call = functools.partial(_EXPAND, border=border, fill=fill)
    return deferred.derive(Image.Image(), Cropped(plan, call, box, colour))


hooks.hook(Image, "Image.load", _load)
hooks.hook(ImageFile, "ImageFile.load", _load)
hooks.hook(Image, "Image.copy", _copy)
hooks.hook(Image, "Image.tobytes", _tobytes)
hooks.hook(Image, "fromarray", _fromarray)
_CONVERT = hooks.hook(Image, "Image.convert", _convert)
_CROP = hooks.hook(Image, "Image.crop", _crop)
_TRANSPOSE = hooks.hook(Image, "Image.transpose", _transpose)
_RESIZE = hooks.hook(Image, "Image.resize", _resize)
_EXPAND = hooks.hook(ImageOps, "expand", _expand)
CAN_REPLAY = None not in (_CROP, _TRANSPOSE, _RESIZE, _EXPAND)  # Else one had been replaced.
