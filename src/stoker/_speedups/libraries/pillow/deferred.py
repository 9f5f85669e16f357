"""Deferred images: real Pillow images whose pixels are computed when something first needs them.

In the place of its pixels such an image has a plan. While a sample is loading, a descriptor on the
class exchanges the one for the other. When the sample is done, all that still holds a plan gets
its pixels.
"""

import functools
import gc
import weakref
from typing import Any

from PIL import Image

from stoker._speedups.libraries.pillow.rendering import MODES, core_of
from stoker._speedups.pixels.plans import Plan
from stoker._speedups.runtime import hooks, scope
from stoker._util.patching import Patch

_PIXELS = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"
_READONLY = "_readonly" if isinstance(vars(Image.Image).get("readonly"), property) else "readonly"


class _Pending:
    """Pixels that are still to come. Whatever shares this object will share them."""

    __slots__ = ("__weakref__", "_cores", "mode", "plan", "size")

    def __init__(self, plan: Plan) -> None:
        self.plan: Plan | None = plan
        self.mode = MODES[plan.channels] if plan.blank is None else plan.blank.mode
        self.size = plan.size
        self._cores: list[Any] = []

    def core(self) -> Any:
        if (plan := self.plan) is not None:
            self._cores.append(core_of(plan))
            self.plan = None
        return self._cores[0]  # Another thread may have been faster.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.core().__reduce_ex__(protocol)


def plan_of(image: Image.Image) -> Plan | None:
    pixels = vars(image).get(_PIXELS)
    return pixels.plan if type(pixels) is _Pending else None


def has_pixels(image: Image.Image) -> bool:
    return vars(image).get(_PIXELS) is not None


def _finish_later(image: Image.Image, pending: _Pending) -> None:
    sample = scope.current.sample
    sample.defer(functools.partial(_finish, sample, weakref.ref(image), weakref.ref(pending)))
    if not sample.is_fast:  # This thread has outlasted the sample that started it.
        _settle(vars(image))


def defer(image: Image.Image, plan: Plan) -> None:
    """Replace an image's pixels by a plan."""
    pending = vars(image)[_PIXELS] = _Pending(plan)
    _finish_later(image, pending)


def replace_plan(image: Image.Image, plan: Plan) -> None:
    """Give an image that is still deferred another plan for the same pixels."""
    if type(pixels := vars(image).get(_PIXELS)) is _Pending and pixels.plan is not None:
        pixels.plan = plan


def derive(parent: Image.Image, plan: Plan) -> Image.Image:
    """A new image with this plan, and with what Pillow's operations carry over from `parent`."""
    pending = _Pending(plan)
    image = parent._new(pending)  # type: ignore[arg-type]  # It reads only mode and size.
    _finish_later(image, pending)
    return image


def _settle(attributes: dict[str, Any]) -> None:
    if type(pixels := attributes.get(_PIXELS)) is _Pending:
        core = pixels.core()
        # Another thread may have changed the image since. None can run between these two lines.
        if _PIXELS in attributes and attributes[_PIXELS] is pixels:
            attributes[_PIXELS] = core


def _finish(
    sample: scope.Sample, image: "weakref.ref[Image.Image]", pending: "weakref.ref[_Pending]"
) -> None:
    if (alive := image()) is not None:
        _settle(vars(alive))
    # If it lives on, the image's `__dict__` has been copied, or another thread is at work on it.
    if not sample.has_threads and (pixels := pending()) is not None:
        for holder in gc.get_referrers(pixels):
            attributes = vars(holder) if issubclass(type(holder), Image.Image) else holder
            if type(attributes) is dict:
                _settle(attributes)


class Access:
    """What `load` gives for a deferred image. Pillow's own access is made on first use."""

    def __init__(self, image: Image.Image) -> None:
        attributes = vars(image)  # Pillow's own `readonly` would compute the pixels.
        self._pixels, self._is_readonly = attributes[_PIXELS], attributes[_READONLY]
        self._access, alive = None, weakref.ref(self)
        scope.current.sample.defer(lambda: (one := alive()) and one._real())

    def _real(self) -> Any:
        if self._access is None:
            core = pixels.core() if type(pixels := self._pixels) is _Pending else pixels
            self._access, self._pixels = core.pixel_access(self._is_readonly), core
        return self._access

    def __getitem__(self, place: Any) -> Any:
        return self._real()[place]

    def __setitem__(self, place: Any, colour: Any) -> None:
        self._real()[place] = colour


class _OnDemand:
    """The descriptor of an image's pixels, which computes them if they are still to come."""

    def __get__(self, image: Image.Image | None, kind: type) -> Any:
        if image is None or _PIXELS not in (attributes := image.__dict__):
            raise AttributeError(f"{kind.__name__!r} object has no attribute {_PIXELS!r}")
        if type(attributes[_PIXELS]) is _Pending:
            _settle(attributes)
        return attributes[_PIXELS]

    def __set__(self, image: Image.Image, pixels: Any) -> None:
        image.__dict__[_PIXELS] = pixels

    def __delete__(self, image: Image.Image) -> None:
        if image.__dict__.pop(_PIXELS, self) is self:
            raise AttributeError(_PIXELS)


# Whether this Pillow keeps an image's pixels as the known versions do.
IS_POSSIBLE = _PIXELS in vars(Image.Image()) and _PIXELS not in vars(Image.Image)
if IS_POSSIBLE:
    hooks.FAST_PATHS.add(Patch(Image.Image, _PIXELS, lambda missing: _OnDemand()))
