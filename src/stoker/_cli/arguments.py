"""Argument types that the commands share."""

import argparse
import contextlib
from collections.abc import Callable
from typing import Any


def checked(
    convert: Callable[[str], Any], is_valid: Callable[[Any], object], expected: str
) -> Callable[[str], Any]:
    """Return a `type` for argparse, whose complaint says what was `expected`."""

    def parse(argument: str) -> Any:
        with contextlib.suppress(ValueError):
            if is_valid(value := convert(argument)):
                return value
        raise argparse.ArgumentTypeError(f"{argument!r} is not {expected}")

    return parse


def number_or_text(argument: str) -> int | str:
    return int(argument) if argument.isdecimal() else argument


threads = checked(int, lambda count: 1 <= count <= 4096, "a number from 1 to 4096")
