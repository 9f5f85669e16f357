"""The one definition of the user's code, which goes by where a file lies and not by its name.

All code is the user's but that of Python, of stoker, of torch, and what lies in site-packages. So
a project's own `datasets` is the user's, and so is a package that is installed in editable mode.
Stored digests of code depend on this definition: to change it is to change their format.
"""

import functools
import os
import re
import sys

PYTHONS_MODULES = sys.stdlib_module_names - {"__main__"}
_INSTALLED = re.compile(r"(?:site|dist)-packages\W?(\w*)")
_ANY_PYTHONS = re.compile(r"^<frozen|/lib(64)?/python3\.\d+t?/")  # A stack may be another Python's.
_THIS_PYTHONS = os.path.dirname(os.__file__) + os.sep, os.path.join(sys.base_exec_prefix, "DLLs")


def installed_package(file: str) -> str | None:
    """Return the top-level package of a file in site-packages, or None for any other file."""
    return (found := _INSTALLED.search(file)) and found[1]


def is_pythons_file(file: str) -> bool:
    is_inside = file.startswith(_THIS_PYTHONS) or _ANY_PYTHONS.search(file)
    return bool(is_inside) and installed_package(file) is None


@functools.lru_cache(maxsize=8192)
def is_users_file(file: str) -> bool:
    homes = (os.path.dirname(home) + os.sep for home in map(_file_of, ("stoker", "torch")) if home)
    is_foreign = file.startswith(tuple(homes)) or is_pythons_file(file)
    return not is_foreign and installed_package(file) is None


def is_users_module(name: str) -> bool:
    """Whether the module of this name is the user's. One with no file goes with its package."""
    package = name.partition(".")[0]
    if not (file := _file_of(name) or _file_of(package)):
        return package not in PYTHONS_MODULES
    # Under `python -m cProfile script.py`, the file of `__main__` is the profiler's.
    return installed_package(file) is None if name == "__main__" else is_users_file(file)


def _file_of(module: str) -> str:
    try:  # `getattr` would make a lazy module load.
        file = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return ""
    return file if type(file) is str else ""
