"""stoker keeps a PyTorch training loop fed: `from stoker import DataLoader`."""

import importlib as _importlib
import typing as _typing

from stoker._compat import serve_former_paths as _serve_former_paths
from stoker._integrations import watch_frameworks as _watch_frameworks
from stoker._util.errors import StokerError, StokerWarning

if _typing.TYPE_CHECKING:
    from stoker._datasets.caches.cached import cached
    from stoker._datasets.packs.packed import Packed
    from stoker._datasets.packs.packing import pack
    from stoker._datasets.records import Records
    from stoker._datasets.windows import Windows
    from stoker._doctor.api import doctor
    from stoker._doctor.trials.verify import verify
    from stoker._integrations.install import install
    from stoker._loader.data_loader import DataLoader
    from stoker._loader.zip import Zip
    from stoker._sampling.buckets import Buckets
    from stoker._sampling.mix import Mix
    from stoker._sampling.stream import Stream

__version__ = "0.2.0"
__all__ = [
    "Buckets",
    "DataLoader",
    "Mix",
    "Packed",
    "Records",
    "StokerError",
    "StokerWarning",
    "Stream",
    "Windows",
    "Zip",
    "cached",
    "doctor",
    "install",
    "pack",
    "verify",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Buckets": "_sampling.buckets",
    "DataLoader": "_loader.data_loader",
    "Mix": "_sampling.mix",
    "Packed": "_datasets.packs.packed",
    "Records": "_datasets.records",
    "Stream": "_sampling.stream",
    "Windows": "_datasets.windows",
    "Zip": "_loader.zip",
    "cached": "_datasets.caches.cached",
    "doctor": "_doctor.api",
    "install": "_integrations.install",
    "pack": "_datasets.packs.packing",
    "verify": "_doctor.trials.verify",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"stoker.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


_serve_former_paths()
# Now, not at the first loader: Lightning reads a checkpoint before it asks for one.
_watch_frameworks()
