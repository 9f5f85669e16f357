"""The pickling of classes and functions that the other process cannot import by name."""

import pickle
import sys
import weakref
from typing import Any

MAIN_MODULES = ("__main__", "__mp_main__")

# A class is known by its id in the trainer. A forked worker has the same ids; any other worker
# learns them from the classes that it was sent by value.
_known: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
_trainer_ids: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()
_definitions: "weakref.WeakKeyDictionary[type, bytes | None]" = weakref.WeakKeyDictionary()


def remember_origin(copy: type, trainer_id: int) -> None:
    _known[trainer_id] = copy
    _trainer_ids[copy] = trainer_id


def look_up(module: str, qualname: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found


def has_name(definition: Any) -> bool:
    """Whether a class or function can be found again from its module and name."""
    return look_up(definition.__module__, definition.__qualname__) is definition


def reduce_class(kind: type, main_is_shared: bool) -> Any:
    """For a pickler's `reducer_override`."""
    if kind.__module__ == "builtins":
        return NotImplemented
    if has_name(kind) and (main_is_shared or kind.__module__ not in MAIN_MODULES):
        return NotImplemented
    definition = None if kind in _trainer_ids else _definition(kind)
    identity = _trainer_ids.get(kind, id(kind))
    return _find_class, (identity, kind.__module__, kind.__name__, kind.__qualname__, definition)


def reduce_function(function: Any, main_is_shared: bool) -> Any:
    if has_name(function) and (main_is_shared or function.__module__ not in MAIN_MODULES):
        return NotImplemented
    import cloudpickle

    return pickle.loads, (cloudpickle.dumps(function),)


def _definition(kind: type) -> bytes | None:
    """The class itself, in case the other process has never seen it."""
    if kind not in _definitions:
        import cloudpickle

        try:
            definition = cloudpickle.dumps(kind)
        except Exception:
            definition = None
        # It rides in every message, and may drag large globals along.
        _definitions[kind] = definition if definition and len(definition) < 1 << 16 else None
    return _definitions[kind]


def _search(identity: int) -> type | None:
    pending, seen = [object], set()
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            if id(kind) == identity:
                return kind
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
    return None


_foreign: dict[tuple[int, str], type] = {}


def _find_class(
    identity: int, module: str, name: str, qualname: str, definition: bytes | None
) -> type:
    if foreign := _foreign.get((identity, qualname)):
        return foreign
    kind = _known.get(identity) or _search(identity)
    if kind is not None and kind.__name__ == name:
        _known[identity] = kind
        return kind
    kind = look_up(module, qualname) or (pickle.loads(definition) if definition else None)
    if not isinstance(kind, type):
        raise pickle.UnpicklingError(
            f"the class {module}.{qualname} exists only in the other process; "
            "define it at the top level of a module"
        )
    if len(_foreign) > 256:
        _foreign.clear()
    _foreign[identity, qualname] = kind
    return kind
