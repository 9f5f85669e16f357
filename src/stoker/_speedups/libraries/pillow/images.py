"""The hooks that load, crop and flip images. Each notes its operation in a plan.

A hook acts only on arguments for which Pillow would neither raise nor warn.
"""

import dis
import functools
import numbers
import sys
import types
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from stoker._native import native
from stoker._speedups.libraries.pillow import deferred, jpeg, png, rendering
from stoker._speedups.libraries.pillow.rendering import (
    CHANNELS,
    array_of,
    copied,
    core_of,
    is_exact,
)
from stoker._speedups.libraries.pillow.state import PLAIN_IMAGES, is_plain
from stoker._speedups.pixels.plans import Box, Converted, Cropped, Plan, Stored, Transposed, noise
from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath, switched_off

_MOST_SIDE = 1 << 20  # Far below where Pillow's integers and float32 coordinates give out.
_MOST_STEPS = 64  # Of a plan, which is computed by recursion.
_INTEGER = frozenset({int})
# Whether each method reverses an image's columns, reverses its rows, and swaps them.
TRANSPOSITIONS: dict[Any, tuple[bool, bool, bool]] = {
    Image.Transpose.FLIP_LEFT_RIGHT: (True, False, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True, False),
    Image.Transpose.ROTATE_90: (True, False, True),
    Image.Transpose.ROTATE_180: (True, True, False),
    Image.Transpose.ROTATE_270: (False, True, True),
    Image.Transpose.TRANSPOSE: (False, False, True),
    Image.Transpose.TRANSVERSE: (True, True, True),
}
_NO_CORE = (
    "stoker's native core is missing, so images load at Pillow's own speed. Install stoker again "
    "with a C compiler at hand; `pip install --verbose` shows why the build failed."
)


def _self_test() -> bool:
    pixels = noise(3, 5, 7)
    grey, colour = Stored(pixels[:, :, :1].copy()), Stored(pixels)
    plans = [
        Converted(grey, functools.partial(Image.Image.convert, mode="RGB"), 3),
        Cropped(colour, functools.partial(Image.Image.crop, box=(-1, 2, 5, 9)), (-1, 2, 5, 9)),
        Cropped(grey, functools.partial(ImageOps.expand, border=2, fill=9), (-2, -2, 9, 7), (9,)),
        *(transposed(colour, method) for method in TRANSPOSITIONS),
    ]
    blank = rendering.Computed(pixels, (), (), Image.Image.copy, 0)
    made = (array_of(Image.Image()._new(core_of(plan))) for plan in (colour, blank))
    is_kept = all(np.array_equal(array, pixels) for array in made)
    return deferred.IS_POSSIBLE and is_kept and all(map(is_exact, plans))


DEFERRED = FastPath("deferred image", "Pillow", _self_test)
PATHS = (DEFERRED,)


def can_defer() -> bool:
    if native.core() is None:
        switched_off.setdefault("native core", _NO_CORE)
        scope.decline("the native core is missing")
        return False
    return DEFERRED.is_on()


def plan_for(image: Image.Image) -> Plan | None:
    """The plan of a deferred image. An opened JPEG or PNG file becomes one, and is not loaded."""
    if (plan := deferred.plan_of(image)) is not None:
        has_new_palette = image.palette and image.palette.dirty  # Pillow's `load` would apply it.
        return (
            plan if plan.steps < _MOST_STEPS and is_plain(image) and not has_new_palette else None
        )
    if png.is_unloaded(image):
        return png.read(image, PATHS) if is_plain(image) and can_defer() else None
    if not (jpeg.is_unloaded(image) and is_plain(image) and can_defer()):
        return None
    if (plan := jpeg.read(image, PATHS)) is not None:
        deferred.defer(image, plan)
    return plan


def plan_or_copy(image: Image.Image, keeps_filler: bool = False) -> Plan | None:
    """A plan for any image of a suitable mode; if need be, of a copy of its pixels."""
    mode, size = image.mode, image.size
    if mode not in CHANNELS:
        scope.decline(f"image of mode {mode}")
    elif (plan := plan_for(image)) is not None:
        return plan
    elif is_usual(size) and is_plain(image) and can_defer():
        with scope.libraries_alone():
            before = mode, size, "transparency" in image.info
            image.load()  # A few formats settle those only now.
            if (image.mode, image.size, "transparency" in image.info) == before:
                return copied(image, PATHS) if keeps_filler else Stored(array_of(image), PATHS)
    return None


def is_usual(size: Any) -> bool:
    """Whether Pillow makes an image of this size without a warning, and exactly."""
    width, height = size
    limit = Image.MAX_IMAGE_PIXELS
    in_range = 0 < width <= _MOST_SIDE and 0 < height <= _MOST_SIDE
    return bool(in_range and (limit is None or width * height <= limit))


def are_numbers(values: Any, count: int, kind: type | tuple[()] = ()) -> bool:
    """Whether it is a tuple or list of so many plain integers, or else numbers of `kind`."""
    if type(values) not in (tuple, list) or len(values) != count:
        return False
    return _INTEGER.issuperset(map(type, values)) or all(
        type(value) is int or isinstance(value, kind) for value in values
    )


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
    call = functools.partial(_TRANSPOSE or Image.Image.transpose, method=method)
    return Transposed(plan, call, TRANSPOSITIONS[method])


def expanded(plan: Plan, border: Box, colour: tuple[int, ...]) -> Plan:
    """The plan with a border at the left, top, right and bottom, of a value for each channel."""
    box = -border[0], -border[1], plan.size[0] + border[2], plan.size[1] + border[3]
    return Cropped(plan, functools.partial(_EXPAND, border=border, fill=colour), box, colour)


@functools.lru_cache(maxsize=256)
def _drops_result(code: types.CodeType, offset: int) -> bool:
    """Whether the call at `offset` is a statement of its own."""
    later = (each for each in dis.get_instructions(code) if each.offset > offset)
    return next(later).opname == "POP_TOP"


def _load(self: Image.Image) -> Any:
    """Defer a `load()` whose result is dropped. Should it be used after all, it still works."""
    caller = sys._getframe(2)
    if png.is_unloaded(self):  # Even all of its pixels come sooner by way of a plan.
        plan_for(self)
    if caller.f_globals is vars(Image):  # Pillow's own methods go on to use the pixels.
        return NotImplemented
    if deferred.plan_of(self) is None and not jpeg.is_unloaded(self):
        return NotImplemented
    is_deferred = _drops_result(caller.f_code, caller.f_lasti) and plan_for(self) is not None
    return deferred.Access(self) if is_deferred else NotImplemented


def _copy(self: Image.Image) -> Any:
    plan = plan_for(self)
    return NotImplemented if plan is None else deferred.derive(self, plan)


def _crop(self: Image.Image, box: Any) -> Any:
    if not are_numbers(box, 4, numbers.Real) or not all(abs(edge) <= _MOST_SIDE for edge in box):
        return NotImplemented
    left, top, right, bottom = [int(round(edge)) for edge in box]  # noqa: RUF046 (numpy's are not)
    if not is_usual((right - left, bottom - top)) or (plan := plan_for(self)) is None:
        return NotImplemented
    call = functools.partial(_CROP, box=tuple(box))
    return deferred.derive(self, Cropped(plan, call, (left, top, right, bottom)))


def _transpose(self: Image.Image, method: Any) -> Any:
    plan = plan_for(self) if isinstance(method, int) and method in TRANSPOSITIONS else None
    return NotImplemented if plan is None else deferred.derive(self, transposed(plan, method))


def _tobytes(self: Image.Image) -> Any:
    plan = None if self.mode == "1" else plan_for(self)  # Pillow packs those into bits.
    return NotImplemented if plan is None else rendering.packed_pixels(plan).tobytes()


def _fromarray(obj: Any) -> Any:
    """A deferred copy of an RGB array. A grey image has to share its array's memory."""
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
    if type(border) is not tuple or not (
        are_numbers(border, 2, int) or are_numbers(border, 4, int)
    ):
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
_CROP = hooks.hook(Image, "Image.crop", _crop)
_TRANSPOSE = hooks.hook(Image, "Image.transpose", _transpose)
_EXPAND = hooks.hook(ImageOps, "expand", _expand)
CAN_REPLAY = None not in (_CROP, _TRANSPOSE, _EXPAND)  # Else one had been replaced.
