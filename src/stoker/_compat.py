"""The former paths of moved modules, which pickled datasets still name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "stoker._datasets.cache": "stoker._datasets.caches.cached",
    "stoker._datasets.cache_source": "stoker._datasets.caches.source",
    "stoker._datasets.layout": "stoker._datasets.packs.layout",
    "stoker._datasets.manifest": "stoker._datasets.packs.manifest",
    "stoker._datasets.shard_sampler": "stoker._datasets.packs.shard_sampler",
}


class _MovedModules(MetaPathFinder, Loader):
    """An importer that gives each former path the contents of the module's present one."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module(_MOVED[module.__name__])
        vars(module).update(vars(present) | vars(module))


def serve_former_paths() -> None:
    sys.meta_path.append(_MovedModules())
