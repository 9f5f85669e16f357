"""Carries hooks into every Python process of a command, through its environment.

A hook is "module:function". It is called as the interpreter starts, so it should import little
and leave the rest to `after_import`. A forked process inherits what the hook did.
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HOOKS = "STOKER_HOOKS"
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def hooked_environment(hook: str, variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return this environment plus `variables`, with `hook` after any hooks that it has."""
    environment = {**os.environ, **(variables or {})}
    hooks = [*environment.get(_HOOKS, "").split(), hook]
    environment[_HOOKS] = " ".join(dict.fromkeys(hooks))
    path = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join([_SITE, *(one for one in path if one != _SITE)])
    return environment


def run_hooks() -> None:
    for hook in os.environ.get(_HOOKS, "").split():
        _call(lambda hook=hook: _resolve(hook)(), hook)  # type: ignore[misc]


def after_import(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the module `name` has been run: now, if it is already imported.

    Modules that are importing `name` at that moment are still incomplete. An error in `callback`
    is printed, and breaks no import.
    """
    if name in sys.modules:
        _call(callback, f"the hook on {name}")
    else:
        sys.meta_path.insert(0, _CallbackFinder(name, callback))


def _resolve(hook: str) -> Any:
    module, _, function = hook.partition(":")
    return getattr(importlib.import_module(module), function)


def _call(callback: Callable[[], object], name: str) -> None:
    try:
        callback()
    except Exception as error:  # The user's program matters more than the hook.
        print(f"stoker: {name} failed in process {os.getpid()}: {error!r}", file=sys.stderr)


class _CallbackFinder:
    """An import finder that wraps the loader of one module."""

    def __init__(self, name: str, callback: Callable[[], object]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _CallbackLoader(spec, self)  # type: ignore[assignment]
                return spec
        return None


class _CallbackLoader:
    """Stands in for a module's loader until the module runs. Looking a module up runs nothing."""

    def __init__(self, spec: ModuleSpec, finder: _CallbackFinder) -> None:
        self._spec, self._finder = spec, finder
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            # A new list, since an import in another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]
            _call(self._finder.callback, f"the hook on {self._finder.name}")
