"""A loader's own options, and the environment variables through which they reach every loader.

An option is a field here and a parameter of `DataLoader`. Its check and its flag follow from the
field. The command line uses this module, so it does not import torch.
"""

import dataclasses
import json
import numbers
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker._util.sizes import parse_bytes

OPTIONS_VARIABLE = "STOKER_RUN_OPTIONS"
LAUNCHER_VARIABLE = "STOKER_RUN_PID"
_MOST_THREADS = 4096


class Values(NamedTuple):
    """The values that an option may have."""

    expected: str  # What they are, as an error says it.
    accepts: Callable[[Any], object]  # It may also refuse by a ValueError or a TypeError.
    metavar: str | None = None  # For a flag that takes a value,
    parse: Callable[[str], Any] = str  # and the value for its text,
    choices: tuple[str, ...] = ()  # or else the texts that it takes.


def _one_of(*choices: str | None) -> Values:
    listed = " or ".join(f'"{choice}"' if choice else "None" for choice in choices)
    return Values(listed, choices.__contains__, choices=tuple(filter(None, choices)))


def _number(kind: Any, least: float, most: float) -> Callable[[Any], bool]:
    return lambda value: (
        type(value) is not bool and isinstance(value, kind) and least <= value <= most
    )


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _is_device(value: Any) -> object:
    import torch

    try:
        return value is None or torch.device(value)
    except RuntimeError as error:
        raise ValueError(error) from None


def _is_folder(path: Any) -> bool:
    folder = "." if path is None else os.path.expanduser(os.fsdecode(path))
    return bool(folder) and "://" not in folder and not os.path.isfile(folder)


def _absolute(folder: str) -> str:
    """A script may change its working directory."""
    return os.path.abspath(os.path.expanduser(folder)) if _is_folder(folder) else folder


def number_or_text(argument: str) -> int | str:
    return int(argument) if argument.isdecimal() else argument


SWITCH = Values("True or False", lambda value: isinstance(value, bool))
THREADS = Values(
    f"a number from 1 to {_MOST_THREADS}",
    _number(numbers.Integral, 1, _MOST_THREADS),
    "N",
    int,
)
_BUDGET = Values(
    'a size above 0, or "auto"', lambda v: _is_auto(v) or parse_bytes(v) > 0, "SIZE", number_or_text
)
_ROOM = Values(
    'a size, or "auto"',
    lambda value: value is None or _is_auto(value) or parse_bytes(value) >= 0,
    "auto|SIZE",
    number_or_text,
)
_SHARE = Values("a share from 0 to 1, such as 0.2", _number(numbers.Real, 0, 1), "SHARE", float)
_FOLDER = Values("a local folder", _is_folder, "DIR", _absolute)


def _option(default: Any, values: Values, flag_help: str | None = None) -> Any:
    """With no `flag_help`, `stoker run` has no flag for it."""
    return dataclasses.field(default=default, metadata={"values": values, "help": flag_help})


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that stoker's loader has beyond torch's. It checks them as it is made."""

    threads: int = _option(1, THREADS, "concurrent __getitem__ calls a worker")
    memory: int | str = _option("auto", _BUDGET, "each loader's budget, such as 2GB")
    device: Any = _option(None, Values("a device", _is_device))  # noqa: RUF009 (it is a field)
    on_error: str = _option("raise", _one_of("raise", "skip"), "skip: go on past a bad sample")
    backend: str = _option("local", _one_of("local", "ray"))
    speedups: bool = _option(True, SWITCH, "leave decoding, resizing and reading to the libraries")
    skip_limit: float = _option(0.05, _SHARE, "the share of samples that may be skipped: 0.05")
    cache: int | str | None = _option(None, _ROOM, "keep small files and decoded images")
    cache_path: Any = _option(None, _FOLDER, "keep them on a disk, for later runs")  # noqa: RUF009
    seeding: str = _option("sample", _one_of("sample", "worker"), "worker: exactly torch's draws")
    even_ranks: str | None = _option(
        None, _one_of(None, "stop", "repeat"), "equal steps on all ranks"
    )
    stateless: bool = _option(False, SWITCH, "no sample depends on who loads it, so work may move")
    repair: bool = _option(True, SWITCH, "only warn of mistakes that repeat or lose samples")

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            value, values = getattr(self, name), field.metadata["values"]
            kind, reason = ValueError, ""
            try:
                if value is field.default or values.accepts(value):
                    continue
            except (TypeError, ValueError) as error:
                kind, reason = type(error), f": {error}"  # type: ignore[assignment]
            raise kind(f"{name} must be {values.expected}, not {value!r}{reason}")


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def run_options() -> dict[str, Any]:
    """The flags that `stoker run` was given."""
    return json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")


def is_disabled() -> bool:
    """Whether STOKER_DISABLE asks for torch's engine everywhere."""
    return os.environ.get("STOKER_DISABLE", "").strip().lower() not in ("", "0", "false", "no")
