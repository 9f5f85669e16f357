"""Deferred images: real Pillow images whose pixels are computed when something first needs them.

Such an image has a plan, and lacks the attribute in which Pillow keeps its pixels. While a sample
is loading, a descriptor on the class supplies that attribute. When the sample is done, each
deferred image that is still alive gets its pixels.
"""

import functools
import weakref
from typing import Any

import numpy as np
from PIL import Image

from stoker._speedups import hooks, native, scope
from stoker._speedups.plans import CHANNELS, Plan, render

_PIXELS = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"
_PLAN = "_stoker_plan"


def plan_of(image: Image.Image) -> Plan | None:
    attributes = vars(image)
    return None if _PIXELS in attributes else attributes.get(_PLAN)


def defer(image: Image.Image, plan: Plan) -> Image.Image:
    """Replace an image's pixels by a plan."""
    sample = scope.current.sample
    assert sample is not None
    sample.unfinished.append(functools.partial(_finish, weakref.ref(image)))
    attributes = vars(image)
    attributes[_PLAN] = plan
    del attributes[_PIXELS]
    return image


def replace_plan(image: Image.Image, plan: Plan) -> None:
    """Give an image that is still deferred another plan for the same pixels."""
    if plan_of(image) is not None:
        vars(image)[_PLAN] = plan


def derive(parent: Image.Image, plan: Plan) -> Image.Image:
    """A new image with this plan, and with what Pillow's operations carry over from `parent`."""
    return defer(parent._new(plan), plan)  # type: ignore[arg-type]  # It reads only mode and size.


def packed_pixels(plan: Plan) -> np.ndarray:
    return native.pack(render(plan), CHANNELS[plan.mode])


def _compute(image: Image.Image) -> None:
    attributes = vars(image)
    if (plan := plan_of(image)) is not None:
        computed = Image.new(plan.mode, plan.size, None)
        computed.frombytes(packed_pixels(plan).data.cast("B"))  # type: ignore[arg-type]
        attributes.setdefault(_PIXELS, computed.im)  # Another thread may have been faster.
    attributes.pop(_PLAN, None)


def _finish(reference: "weakref.ref[Image.Image]") -> None:
    if (image := reference()) is not None:
        _compute(image)


class _OnDemand:
    """The descriptor. Python asks it only for an image that lacks the attribute."""

    def __get__(self, image: Image.Image | None, kind: type) -> Any:
        if image is not None:
            _compute(image)
            if _PIXELS in vars(image):
                return vars(image)[_PIXELS]
        raise AttributeError(f"{kind.__name__!r} object has no attribute {_PIXELS!r}")

    def apply(self) -> None:
        setattr(Image.Image, _PIXELS, self)

    def undo(self) -> None:
        if _PIXELS in vars(Image.Image):
            delattr(Image.Image, _PIXELS)


def is_possible() -> bool:
    """Whether this Pillow keeps an image's pixels as the known versions do."""
    return (
        _PIXELS in vars(Image.Image()) and vars(Image.Image).get(_PIXELS, _ON_DEMAND) is _ON_DEMAND
    )


_ON_DEMAND = _OnDemand()
if is_possible():
    hooks.installed.add(_ON_DEMAND)
