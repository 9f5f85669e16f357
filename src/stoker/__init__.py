"""stoker keeps a PyTorch training loop fed: `from stoker import DataLoader`."""

import importlib as _importlib
import typing as _typing

from stoker._errors import StokerError, StokerWarning
from stoker._integrations import watch_frameworks as _watch_frameworks

if _typing.TYPE_CHECKING:
    from stoker._datasets.cache import cached
    from stoker._datasets.packed import Packed
    from stoker._datasets.packing import pack
    from stoker._datasets.records import Records
    from stoker._datasets.windows import Windows
    from stoker._doctor.api import doctor
    from stoker._integrations.install import install
    from stoker._loader import DataLoader
    from stoker._order.mix import Mix
    from stoker._zip import Zip

__version__ = "0.1.0"
__all__ = [
    "DataLoader",
    "Mix",
    "Packed",
    "Records",
    "StokerError",
    "StokerWarning",
    "Windows",
    "Zip",
    "cached",
    "doctor",
    "install",
    "pack",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "DataLoader": "_loader",
    "Mix": "_order.mix",
    "Packed": "_datasets.packed",
    "Records": "_datasets.records",
    "Windows": "_datasets.windows",
    "Zip": "_zip",
    "cached": "_datasets.cache",
    "doctor": "_doctor.api",
    "install": "_integrations.install",
    "pack": "_datasets.packing",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"stoker.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


# Now, not at the first loader: Lightning reads a checkpoint before it asks for one.
_watch_frameworks()
