"""Argument types that the commands share, and the flags that set a loader's options."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from stoker._launch.options import FIELDS, SWITCH, THREADS, Values, number_or_text


def checked(
    convert: Callable[[str], Any], is_valid: Callable[[Any], object], expected: str
) -> Callable[[str], Any]:
    """Return a `type` for argparse, whose complaint says what was `expected`."""

    def parse(argument: str) -> Any:
        try:
            if is_valid(value := convert(argument)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{argument!r} is not {expected}")

    return parse


def _type_of(values: Values) -> Callable[[str], Any]:
    return checked(values.parse, values.accepts, values.expected)


def add_option_flags(parser: argparse.ArgumentParser, names: Iterable[str] = FIELDS) -> None:
    """A flag that is not given leaves its option at None."""
    for field in (FIELDS[name] for name in names if FIELDS[name].metadata["help"]):
        values, help, flag = field.metadata["values"], field.metadata["help"], field.name
        details: dict[str, Any] = {"type": _type_of(values), "metavar": values.metavar}
        if values.choices:
            details = {"choices": values.choices}
        elif values is SWITCH:
            flag = f"no-{flag}" if field.default else flag
            details = {"action": "store_const", "const": not field.default}
        parser.add_argument(f"--{flag.replace('_', '-')}", dest=field.name, help=help, **details)


threads = _type_of(THREADS)
workers = checked(
    number_or_text, lambda n: n == "auto" or (type(n) is int and n <= 4096), "a number or auto"
)
