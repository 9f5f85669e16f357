"""What a dataset's data hides in other code: imports in functions, memos and native objects."""

import contextlib
import dis
import gc
import importlib.machinery
import importlib.util
import json
import pickle
import types
from collections.abc import Iterator
from typing import Any

from stoker._inspect.objects import is_a, package_of
from stoker._inspect.user_code import PYTHONS_MODULES, is_users_file, is_users_module

# These open files through Python, where a `FileWatch` sees it.
_OPEN_IN_SIGHT = (PYTHONS_MODULES - {"ctypes", "subprocess"}) | {"torch", "numpy", "PIL", "stoker"}
_HEAP_TYPE = 1 << 9


def is_foreign_module(name: str) -> bool:
    return name.partition(".")[0] not in _OPEN_IN_SIGHT and not is_users_module(name)


def is_foreign(code: Any) -> bool:
    """Whether a class or a function is of a library that may open files in native code."""
    package = package_of(code)
    if isinstance(code, type) and package == "builtins":  # Rust's classes may name no module.
        return bool(code.__flags__ & _HEAP_TYPE)
    if type(code) is types.BuiltinFunctionType:
        if package or code.__self__ is None:
            return package not in _OPEN_IN_SIGHT and code.__qualname__.count(".") == 0
        return is_foreign(type(code.__self__))
    return bool(package) and is_foreign_module(code.__module__)


def imports(steps: list[dis.Instruction], package: str | None) -> Iterator[str]:
    """The names of the modules that code imports, and of what it imports from them."""
    steps, module = [step for step in steps if step.opname != "EXTENDED_ARG"], ""
    for at, step in enumerate(steps):
        with contextlib.suppress(ImportError):
            if step.opname == "IMPORT_NAME":
                name = "." * steps[at - 2].argval + step.argval
                module = importlib.util.resolve_name(name, package)
                yield from (module.partition(".")[0], module)
            elif step.opname == "IMPORT_FROM":
                yield f"{module}.{step.argval}"


def users_file_of(module: str) -> str | None:
    """The file that importing a module of the user's would run. Nothing is imported."""
    folders, file = None, None
    for part in module.split("."):
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return None
        folders, file = list(spec.submodule_search_locations or ()), spec.origin
    return file if file and is_users_file(file) else None


def remembered(memo: Any) -> list[tuple[Any, Any]]:
    """The keys and results in an `lru_cache`, which only the garbage collector is shown."""
    held = gc.get_referents(memo)
    table = [one for one in held if type(one) is dict and one is not vars(memo)][-1]
    if memo.cache_info().maxsize is None:
        return list(table.items())
    keys, rest = set(map(id, table)), iter(held)
    return [(one, next(rest)) for one in rest if id(one) in keys]


def native_state(value: Any) -> bytes:
    """The pickle of a library's object that shows no fields, if it has one."""
    try:
        return pickle.dumps(value, 4)
    except Exception:
        return b""


def tokenizer_fields(value: Any) -> dict[str, bytes]:
    """A fast tokenizer in parts, since a call changes its padding but not its vocabulary."""
    if is_a(value, "tokenizers", "Tokenizer"):
        with contextlib.suppress(Exception):  # It has a step that is written in Python.
            parts = json.loads(value.to_str())
            return {key: json.dumps(part, sort_keys=True).encode() for key, part in parts.items()}
        return {"vocabulary": json.dumps(value.get_vocab(), sort_keys=True).encode()}
    return {}
