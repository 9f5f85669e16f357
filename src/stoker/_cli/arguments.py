"""Argument types that the commands share."""

import argparse
import contextlib
import os
from collections.abc import Callable
from typing import Any

from stoker._util.sizes import parse_bytes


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


def size(argument: str) -> int | str:
    """A size, or "auto"."""
    try:
        if argument != "auto":
            parse_bytes(argument)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return number_or_text(argument)


def folder(argument: str) -> str:
    """An absolute path, since the script may change its working directory."""
    if not argument or "://" in argument or os.path.isfile(argument):
        raise argparse.ArgumentTypeError(f"{argument!r} is not a local folder")
    return os.path.abspath(os.path.expanduser(argument))


threads = checked(int, lambda count: 1 <= count <= 4096, "a number from 1 to 4096")
workers = checked(
    number_or_text, lambda n: n == "auto" or (type(n) is int and n <= 4096), "a number or auto"
)
share = checked(float, lambda share: 0 <= share <= 1, "a share from 0 to 1, such as 0.2")
