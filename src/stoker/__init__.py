"""stoker keeps a PyTorch training loop fed: `from stoker import DataLoader`."""

import importlib as _importlib
import typing as _typing

from stoker._errors import StokerError, StokerWarning

if _typing.TYPE_CHECKING:
    from stoker._loader import DataLoader

__version__ = "0.1.0"
__all__ = ["DataLoader", "StokerError", "StokerWarning"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "DataLoader": "_loader",
    "Packed": "_datasets.packed",
    "Records": "_datasets.records",
    "Windows": "_datasets.windows",
    "cached": "_datasets.cache",
    "doctor": "_doctor.api",
    "pack": "_datasets.packing",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"stoker.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
