"""Readers of one object's class, attributes and code, which run none of the user's code."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from stoker._inspect.user_code import PYTHONS_MODULES, is_users_module

# What these packages' objects hold is never the dataset's own state.
OPAQUE_PACKAGES = frozenset(
    {"numpy", "pandas", "pyarrow", "polars", "PIL", "h5py", "scipy", "pathlib", "logging"}
    | {"threading", "multiprocessing", "concurrent", "asyncio", "enum", "typing", "random"}
    | {"IPython", "ipykernel", "tqdm", "wandb", "lightning", "pytorch_lightning", "ray"}
)
_LIBRARIES = (
    OPAQUE_PACKAGES
    | PYTHONS_MODULES
    | {"torch", "torchvision", "torchaudio", "torchdata", "stoker", "cv2", "sklearn", "timm"}
    | {"datasets", "transformers", "tokenizers", "albumentations", "webdataset", "fsspec"}
)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Through `type` itself, since a metaclass may override these.
class_dict = type.__dict__["__dict__"].__get__
class_bases = type.__dict__["__mro__"].__get__
_class_module = type.__dict__["__module__"].__get__


def package_of(definition: Any) -> str:
    """Return the top-level package that defines a class or a function."""
    try:
        is_class = issubclass(type(definition), type)
        return (_class_module(definition) if is_class else definition.__module__).partition(".")[0]
    except (AttributeError, TypeError):
        return ""


def is_a(value: object, module: str, *names: str) -> bool:
    """Test for a library's classes, without importing it or asking `value` for its class."""
    for name in names:
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and type.__subclasscheck__(kind, type(value)):
            return True
    return False


def is_library(module: object) -> bool:
    """Whether a module is a well-known library's, whose classes and globals are not worth a look.

    Any other installed package may be the user's project, or hold state that bears on samples.
    """
    if not isinstance(module, str):
        return True
    return module.partition(".")[0] in _LIBRARIES and not is_users_module(module)


def attributes(value: object) -> dict[str, Any]:
    """Return an object's `__dict__`, or an empty one if reading it would run the user's code."""
    for base in class_bases(type(value)):
        descriptor = class_dict(base).get("__dict__")
        if type(descriptor) in _DESCRIPTORS:
            found = descriptor.__get__(value)
            return found if type(found) is dict else {}
    return {}


def fields(value: object) -> dict[str, Any]:
    """Return an object's attributes, with those in slots. The result is not to be changed."""
    slots = {}
    for members in map(class_dict, class_bases(type(value))):
        for name, member in members.items() if "__slots__" in members else ():
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It has no value yet.
                    slots[name] = member.__get__(value)
    return attributes(value) | slots if slots else attributes(value)


def closure(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yield the name and the value of each variable that a function has captured."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield a function's or a module's code, and that of every function inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_code(constant)


def names_in(code: types.CodeType) -> list[str]:
    """List the globals and attributes that a function and those nested in it mention."""
    return [name for part in nested_code(code) for name in part.co_names]
