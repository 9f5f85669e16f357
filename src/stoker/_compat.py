"""The module paths that stored caches and pickles name, and an importer that keeps them valid.

Whoever moves a module that stored data names, or renames a class that is pickled, records it here.
The golden stores of the tests fail to open otherwise.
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
    "stoker._datasets.object_store": "_datasets.packs.object_store",
    "stoker._datasets.probe": "_datasets.fingerprint.probe",
    "stoker._datasets.shard_sampler": "_datasets.packs.shard_sampler",
    "stoker._speedups.cache": "_file_cache",
    "stoker._speedups.cache.client": "_file_cache.client",
}
_RENAMED = {"Findings": "ProbeResult", "Layout": "SampleLayout", "Settings": "SettingsWatch"}


class _StoredPathImporter(MetaPathFinder, Loader):
    """An importer for the stored paths that have no file. It is asked after all others."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_package = any(stored.startswith(f"{name}.") for stored in _STORED_PATHS)
        return ModuleSpec(name, self, is_package=is_package) if name in _STORED_PATHS else None

    def exec_module(self, module: ModuleType) -> None:
        present = vars(importlib.import_module(f"stoker.{_STORED_PATHS[module.__name__]}"))
        renamed = {old: present[new] for old, new in _RENAMED.items() if new in present}
        vars(module).update(present | renamed | vars(module))


def serve_former_paths() -> None:
    sys.meta_path.append(_StoredPathImporter())
