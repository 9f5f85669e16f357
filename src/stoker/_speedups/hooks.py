"""Hooks on the libraries' functions, in place only while some thread is loading.

A hook replaces its function's code, not its name. So it also holds for a function that was
imported by name or stored on a dataset, and a reference taken while loading is the plain function.
"""

import importlib
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, Protocol

from stoker._inspect.libraries import is_own
from stoker._speedups import paths, scope, watches

# A library's module -> ours, which hook it. Ours are imported only after the library is.
_ADAPTERS = {
    "numpy": "numpy_files",
    "torch": "torch_files",
    "PIL.Image": "pillow colour filters",
    "torchvision.transforms": "torchvision_v1 jitter",
    "torchvision.transforms.v2": "torchvision_v2",
    "transformers.image_processing_backends": "image_processors",
}
_STARS: dict[Any, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}


class Change(Protocol):
    """Something done to a library for the time of loading."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


class Hook:
    """A call of `fast` ahead of a library's function, which runs if that returns NotImplemented.

    `fast` names the parameters that it handles. A call that sets another goes to the library.
    """

    def __init__(self, function: types.FunctionType, fast: Callable[..., Any]) -> None:
        self._function = function
        self._plain = watches.plain_codes[function] = function.__code__
        self.original = _copy(function)
        self._hooked = _forwarding_code(self.original, fast)

    def apply(self) -> None:
        if self._function.__code__ is self._plain:
            self._function.__code__ = self._hooked

    def undo(self) -> None:
        if self._function.__code__ is self._hooked:
            self._function.__code__ = self._plain


def _copy(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _forwarding_code(original: types.FunctionType, fast: Callable[..., Any]) -> types.CodeType:
    """Code with the signature of `original`. Having no globals of ours, it holds a constant."""
    handled = list(inspect.signature(fast).parameters)
    parameters = inspect.signature(original).parameters.values()
    passed, conditions, defaults = [], ["_current.sample is not None"], {}
    for parameter in parameters:
        name = parameter.name
        stars = _STARS.get(parameter.kind, "")
        by_name = parameter.kind is parameter.KEYWORD_ONLY
        passed.append(f"{name}={name}" if by_name else stars + name)
        if name not in handled:
            defaults[name] = parameter.default
            conditions.append(f"not {name}" if stars else f"{name} is _defaults[{name!r}]")
    conditions.append(f"(_result := _fast({', '.join(handled)})) is not NotImplemented")
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])
    plain = original.__code__
    source = (
        f"def {plain.co_name}{bare}: _current, _fast, _original, _defaults = 'constant'; "
        f"return _result if {' and '.join(conditions)} else _original({', '.join(passed)})"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, plain.co_filename, "exec"), namespace)
    code: types.CodeType = namespace[plain.co_name].__code__
    constant = (scope.current, fast, original, _Defaults(defaults))
    return code.replace(
        co_consts=tuple(constant if each == "constant" else each for each in code.co_consts),
        co_firstlineno=plain.co_firstlineno,
    )


class _Defaults(dict[str, Any]):
    """A dict that can be a constant of a code object, which debuggers and profilers hash."""

    __hash__ = object.__hash__  # type: ignore[assignment]


def own_function(module: types.ModuleType, name: str) -> types.FunctionType | None:
    """The function at a dotted `name`, unless someone has replaced it with theirs."""
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if type(found) is not types.FunctionType or found.__globals__ is not vars(module):
        return None
    return found if found.__qualname__ == name and is_own(found) and not found.__closure__ else None


def hook(module: types.ModuleType, name: str, fast: Callable[..., Any]) -> Any:
    """Hook a library's function, and return a copy that is never hooked; None if it cannot be."""
    function = own_function(module, name)
    if function is None:
        return None
    if not set(inspect.signature(fast).parameters) <= set(inspect.signature(function).parameters):
        return None
    made = Hook(function, fast)
    installed.add(made)
    return made.original


class Installed:
    """A context in which all changes are applied. Threads may be inside it side by side."""

    def __init__(self, adapters: dict[str, str]) -> None:
        self._changes: list[Change] = []
        self._waiting = dict(adapters)
        self._holders = 0
        self._is_applied = False  # Apart from the count, since Ctrl-C can come between the two.
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def add(self, change: Change) -> None:
        with self._lock:
            self._changes.append(change)
            if self._holders:
                change.apply()

    def prepare(self) -> None:
        """Make the hooks of each library that has been imported by now."""
        for library in self._waiting.keys() & sys.modules.keys():
            if (adapter := self._waiting.pop(library, None)) is not None:
                try:
                    for name in adapter.split():
                        importlib.import_module(f"stoker._speedups.{name}")
                except Exception as error:  # An optional library may be of any version.
                    paths.switched_off[library] = (
                        f"The speedups for {library} do not fit the installed versions "
                        f"({error!r}), so the library does that work alone."
                    )

    def __enter__(self) -> None:
        self.prepare()
        with self._lock:
            self._holders += 1
            if not self._is_applied:
                for change in self._changes:
                    change.apply()
                self._is_applied = True

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._is_applied = False
                for change in self._changes:
                    change.undo()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread may have held it.


installed = Installed(_ADAPTERS)
