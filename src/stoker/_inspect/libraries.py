"""Whether a function is a library's own, and whether anyone has patched a library's module."""

import functools
import itertools
import operator
import os
import sys
import types
from typing import Any

from stoker._inspect.objects import class_dict, closure
from stoker._inspect.user_code import PYTHONS_MODULES, is_pythons_file

# Each package that is trusted, and how the name of its distribution begins.
_DISTRIBUTIONS = {
    **{name: name for name in ("torch", "torchvision", "numpy", "timm", "typing_extensions")},
    **{name: name for name in ("transformers", "datasets", "webdataset", "defusedxml")},
    "PIL": "pillow",
    "cv2": "opencv",
}
_STANDARD = PYTHONS_MODULES - {"unittest"}  # A mock stands for the user's code.
# No known dataset calls these, so a patch of them is harmless. Lightning wraps `torch.compile`.
_NEVER_CALLED = {"torch": ("compile",)}
_HOLDERS = {
    types.MethodType: ("__func__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
}


# By module that was found unpatched: where its values and its code lie, and what those were.
_examined: dict[types.ModuleType, tuple[list[Any], list[Any], list[Any]]] = {}


def trust(package: str) -> None:
    """Count a package among the trusted libraries from now on."""
    if package not in _DISTRIBUTIONS:
        _DISTRIBUTIONS[package] = package
        _folder_of.cache_clear()


def is_installed(module_name: Any) -> bool:
    """Whether a module is Python's, stoker's or a trusted library's, and no namesake of one."""
    package = module_name.partition(".")[0] if type(module_name) is str else ""
    return _folder_of(package, sys.modules.get(package)) is not None


@functools.cache
def _folder_of(package: str, module: types.ModuleType | None) -> str | None:
    """The path with which the names of a trusted package's files begin."""
    file = getattr(module, "__file__", None) or ""
    if package in _STANDARD:
        return "" if not file or is_pythons_file(file) else None
    if not file or (package not in _DISTRIBUTIONS and package != "stoker"):
        return None
    path = os.path.dirname(file) + os.sep if hasattr(module, "__path__") else file
    beside = [name.lower() for name in os.listdir(os.path.dirname(path.rstrip(os.sep)))]
    records = (name for name in beside if name.endswith((".dist-info", ".egg-info")))
    is_recorded = package == "stoker" or any(n.startswith(_DISTRIBUTIONS[package]) for n in records)
    return path if is_recorded else None


def is_own(function: Any) -> bool:
    """Whether calling it runs a trusted library's code, and nothing of the user's that it wraps."""
    return _are_own([function], [], [])


def is_unpatched(module: types.ModuleType) -> bool:
    """Whether all that a module holds, in its classes and registries too, is a library's own."""
    if module in _examined:
        containers, functions, found = _examined[module]
        now = _contents(containers, functions)
        if len(now) == len(found) and all(map(operator.is_, now, found)):
            return True
    members = list(vars(module).values())
    classes = [
        one for one in members if isinstance(one, type) and one.__module__ == module.__name__
    ]
    containers, functions = [vars(module).values(), *(class_dict(c).values() for c in classes)], []
    unused = [vars(module).get(name) for name in _NEVER_CALLED.get(module.__name__, ())]
    held = [one for one in _contents(containers, []) if not any(one is other for other in unused)]
    if not _are_own(held, containers, functions):
        return False
    _examined[module] = containers, functions, _contents(containers, functions)
    return True


def _contents(containers: list[Any], functions: list[Any]) -> list[Any]:
    return [*itertools.chain(*containers), *map(operator.attrgetter("__code__"), functions)]


def _are_own(pending: list[Any], containers: list[Any], functions: list[Any]) -> bool:
    """It adds what it meets to `containers` and `functions`."""
    seen = set()
    while pending:
        value = pending.pop()
        kind = type(value)
        if id(value) in seen:
            continue
        seen.add(id(value))
        if kind is types.FunctionType:
            if not _has_own_code(value):
                return False
            functions.append(value)
            pending += [held for _, held in closure(value)] if value.__closure__ else ()
        elif kind in _HOLDERS:
            pending += [getattr(value, name) for name in _HOLDERS[kind]]
        elif kind in (list, tuple) or issubclass(kind, dict):
            if kind in (list, tuple) or dict.get(value, "__name__") != "builtins":
                containers.append(value if kind in (list, tuple) else dict.values(value))
                pending += containers[-1]
        elif callable(value):
            is_definition = issubclass(kind, type) or kind.__name__.startswith("cython_function")
            if not is_installed((value if is_definition else kind).__module__):
                return False
    return True


def _has_own_code(function: types.FunctionType) -> bool:
    """Whether it was defined in a trusted library. `functools.wraps` cannot fake its globals."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    folder = _folder_of(package, sys.modules.get(package))
    file = function.__code__.co_filename
    # The methods of a dataclass or a named tuple are compiled from text.
    is_generated = file == "<string>" and function.__name__.startswith("__")
    if folder is None:
        return is_generated and package.startswith("namedtuple_")
    return file.startswith(folder) or is_generated
