"""Pillow's resize as a plan. Its self-test also finds the order of this Pillow's two passes."""

import functools
from collections.abc import Callable

from PIL import Image

from stoker._speedups.libraries.pillow.rendering import is_exact
from stoker._speedups.pixels.plans import Call, Plan, Size, Stored, noise
from stoker._speedups.pixels.resize import RADII, Area, Resized
from stoker._speedups.runtime.paths import FastPath

Rule = Callable[[Size, Size], bool]  # Whether the vertical pass is first, by the old and new size.
_RULES: tuple[Rule, ...] = (
    lambda source, size: source[1] - size[1] > max(0, 2 * (source[0] - size[0])),
    lambda source, size: False,
)
# Sizes for a source of 41 by 47, on both sides of each known rule.
_TEST_SIZES = ((36, 36), (36, 37), (50, 46), (50, 47), (50, 61), (13, 11), (41, 9))
_rule = _RULES[0]


def resized(plan: Plan, call: Call, size: Size, resample: int, area: Area) -> Plan:
    made = Resized(plan, call, size, resample, area, _rule(plan.size, size))
    made.paths = plan.paths if RESIZE in plan.paths else (*plan.paths, RESIZE)
    return made


def _follows(rule: Rule, source: Plan, size: Size, resample: int, area: Area) -> bool:
    call = functools.partial(Image.Image.resize, size=size, resample=resample, box=area)
    return is_exact(Resized(source, call, size, resample, area, rule(source.size, size)))


def _self_test() -> bool:
    global _rule  # It is set only when it is known, since other threads may be resizing by then.
    colour, grey = Stored(noise(3, 47, 41)), Stored(noise(1, 47, 41))
    whole, part = (0.0, 0.0, 41.0, 47.0), (1.5, 2.25, 39.0, 40.5)
    cases = [(colour, size, int(Image.Resampling.BILINEAR), whole) for size in _TEST_SIZES]
    cases += [(colour, (23, 58), resample, part) for resample in RADII]
    cases += [(grey, (35, 19), resample, whole) for resample in RADII]
    for rule in _RULES:
        if all(_follows(rule, *case) for case in cases):
            _rule = rule
            return True
    return False


RESIZE = FastPath("resize", "Pillow", _self_test)
