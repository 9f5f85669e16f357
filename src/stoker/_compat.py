"""The module paths that stored caches and pickles name, and an importer that keeps them valid.

Whoever moves one of these modules, or renames a class that is pickled, records it here.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The path in stored data, and where in stoker that module is.
_STORED_PATHS = {
    "stoker._datasets.cache": "_datasets.caches.cached",
    "stoker._datasets.cache_source": "_datasets.caches.source",
    "stoker._datasets.layout": "_datasets.packs.layout",
    "stoker._datasets.manifest": "_datasets.packs.manifest",
    "stoker._datasets.namedtuples": "_datasets.namedtuples",
    "stoker._datasets.object_store": "_datasets.packs.object_store",
    "stoker._datasets.pickling": "_datasets.pickling",
    "stoker._datasets.probe": "_datasets.fingerprint.probe",
    "stoker._datasets.shard_sampler": "_datasets.packs.shard_sampler",
    "stoker._datasets.shared": "_datasets.shared",
    "stoker._engine.stats": "_engine.stats",
}
_RENAMED = {"Findings": "ProbeResult", "Layout": "SampleLayout", "Settings": "SettingsWatch"}
_PACKAGES = {path.rpartition(".")[0] for path in _STORED_PATHS}


class _StoredPathImporter(MetaPathFinder, Loader):
    """An importer for the stored paths that have no file. It is asked after all others."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_stored = name in _STORED_PATHS or name in _PACKAGES
        return ModuleSpec(name, self, is_package=name in _PACKAGES) if is_stored else None

    def exec_module(self, module: ModuleType) -> None:
        if path := _STORED_PATHS.get(module.__name__):
            present = vars(importlib.import_module(f"stoker.{path}"))
            renamed = {old: present[new] for old, new in _RENAMED.items() if new in present}
            vars(module).update(present | renamed | vars(module))


def serve_former_paths() -> None:
    sys.meta_path.append(_StoredPathImporter())
