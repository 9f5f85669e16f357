"""How a library declares its fast paths and its cached readers.

Their patches are in place only while some thread is loading, and act only within a sample's scope.
"""

import inspect
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from stoker._inspect.libraries import is_own
from stoker._speedups.runtime import registry, scope, threads, watches
from stoker._speedups.runtime.scope import current
from stoker._util.events import on_read
from stoker._util.patching import Patch, code_for, copy_of, unwrapped, wrapper_of

# What would compile each function that is called now, as within a `torch.compile` between graphs.
_compiler = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


class PatchSet:
    """Patches that are all applied while anyone holds them. Threads may do so side by side."""

    def __init__(self, *patches: Patch) -> None:
        self._patches = list(patches)
        self._holders: set[object] = set()
        self._is_applied = False  # Apart from the holders, since Ctrl-C can come between the two.
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):  # Another thread may hold the lock at a fork.
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def add(self, patch: Patch) -> None:
        with self._lock:
            self._patches.append(patch)
            if self._holders:
                patch.apply()

    def hold(self, holder: object) -> None:
        registry.declare_hooks()
        with self._lock:
            self._holders.add(holder)
            if not self._is_applied:
                for patch in self._patches:
                    patch.apply()
                self._is_applied = True

    def release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._is_applied = False
                for patch in self._patches:
                    patch.undo()


FAST_PATHS, READERS = PatchSet(), PatchSet()
SHARED = PatchSet(*threads.PATCHES)  # Held with either of those.
# Each gives the steps whose result `dataset[key]` only hands on, if it knows that dataset.
LAST_STEP_FINDERS: list[Callable[[Any, Any], Any]] = []


def hook(module: types.ModuleType, name: str, fast: Callable[..., Any], reads: bool = False) -> Any:
    """Call `fast` ahead of the Python function at a dotted `name`, which runs on NotImplemented.

    `fast` names the parameters that it handles. A call that sets another goes to the library.
    The result is a copy of the function that is never hooked, or None if it cannot be hooked.
    With `reads`, `fast` is also called under a cache while the fast paths are off.
    """
    if (function := _own_function(module, name)) is None:
        return None
    handled, parameters = (inspect.signature(one).parameters for one in (fast, function))
    if handled.keys() - parameters.keys():
        return None
    is_on = "(_current.sample.is_fast or _cache())" if reads else "_current.sample.is_fast"
    conditions = [is_on, "not (_is_traced() or _compiler())"]
    for key, each in parameters.items():
        if key not in handled:
            conditions.append(f"not {key}" if _stars(each) else f"{key} is _default({key!r})")
    conditions.append(f"(_result := _fast({', '.join(handled)})) is not NotImplemented")
    result = f"_result if {' and '.join(conditions)} else _original({{}})"
    default = {key: each.default for key, each in parameters.items()}.get
    values = {
        "_current": current,
        "_cache": scope.cache,
        "_is_traced": is_dynamo_compiling,
        "_compiler": _compiler,
    }
    patches = SHARED if reads else FAST_PATHS
    return _swap_code(patches, function, result, **values, _fast=fast, _default=default)


def _own_function(module: types.ModuleType, name: str) -> Any:
    """The function at a dotted name, if its code is the library's and can be exchanged."""
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if type(function).__name__ == "cython_function_or_method":  # A decorator, as h5py's lock is.
        function = getattr(function, "__wrapped__", None)
    if type(function) is not types.FunctionType or function.__globals__ is not vars(module):
        return None  # Someone has replaced it with theirs.
    is_fit = function.__qualname__ == name and is_own(function) and not function.__closure__
    return function if is_fit else None


def _stars(each: inspect.Parameter) -> str:
    return "*" * (each.kind is each.VAR_POSITIONAL) + "**" * (each.kind is each.VAR_KEYWORD)


def _swap_code(patches: PatchSet, function: Any, result: str, **values: Any) -> Any:
    """Have a function return `result`, in which `{}` stands for its arguments. Gives a copy."""
    parameters = inspect.signature(function).parameters.items()
    passed = [f"{k}={k}" if p.kind is p.KEYWORD_ONLY else _stars(p) + k for k, p in parameters]
    bare = inspect.Signature([inspect.Parameter(key, one.kind) for key, one in parameters])
    result, copy = result.replace("{}", ", ".join(passed)), copy_of(function)
    hooked = code_for(function, str(bare), result, **values, _original=copy)
    plain = watches.plain_codes[function] = function.__code__
    patches.add(Patch(function, "__code__", lambda code: hooked if code is plain else code))
    return copy


def hook_by_name(owner: Any, name: str, fast: Callable[..., Any]) -> None:
    """Make a function `fast(original, *arguments, **options)`, which also serves one written in C.

    Whoever took the function from its owner earlier still calls the library's.
    """

    def call(original: Any, /, *arguments: Any, **options: Any) -> Any:
        if not current.sample.is_fast or is_dynamo_compiling() or _compiler():
            return original(*arguments, **options)
        return fast(original, *arguments, **options)

    FAST_PATHS.add(_wrapping(owner, name, call))


def reader(owner: Any, name: str, around: Callable[..., Any], wraps_any: bool = False) -> None:
    """Under a cache, make a Python or C function `around(cache, original, *arguments, **options)`.

    Someone's patch is left as it is, unless `wraps_any` says that `around` always calls it.
    """

    def read(original: Any, /, *arguments: Any, **options: Any) -> Any:
        on_read(arguments or (*options.values(),))
        if (cache := current.sample.cache) is None or current.skips_cache:
            return original(*arguments, **options)
        return around(cache, original, *arguments, **options)

    READERS.add(_wrapping(owner, name, read, wraps_any))


def code_reader(module: types.ModuleType, name: str, around: Callable[..., Any]) -> bool:
    """As `reader`, for a Python function that programs import by name. False if that cannot be.

    `around` gets every parameter, by position unless it is keyword-only.
    """
    if (function := _own_function(module, name)) is not None:
        result = "_original({}) if (_c := _cache()) is None else _around(_c, _original, {})"
        values = {"_on_read": on_read, "_cache": scope.cache, "_around": around}
        source = function.__code__.co_varnames[0]
        _swap_code(READERS, function, f"_on_read(({source},)) or ({result})", **values)
    return function is not None


def encoder(owner: Any, name: str) -> None:
    """Declare a function that encodes, since what a sample decodes after it is read only once."""

    def encode(cache: Any, original: Any, /, *arguments: Any, **options: Any) -> Any:
        cache.note_encoding()
        return original(*arguments, **options)

    reader(owner, name, encode, wraps_any=True)


def _wrapping(owner: Any, name: str, around: Callable[..., Any], wraps_any: bool = False) -> Patch:
    def make(found: Any) -> Any:
        is_native = type(function := unwrapped(found)) is types.BuiltinFunctionType
        home = getattr(function, "__globals__", {}).get("__name__", "")
        is_librarys = is_native or home == getattr(owner, "__module__", owner.__name__)
        return wrapper_of(found, around) if wraps_any or is_librarys else found

    return Patch(owner, name, make)
