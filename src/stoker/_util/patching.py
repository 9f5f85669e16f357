"""The one way in which stoker changes another package's functions, for good or for a while."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

_MISSING = object()
_numbers = itertools.count()


class Patch:
    """An attribute that is exchanged for `make(its value)`, as often as `apply` and `undo` ask.

    Exchanging a name serves any function, written in Python or in C. Exchanging a Python
    function's `__code__` also reaches those who imported it by name or stored it.
    """

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._make = owner, name, make
        is_slot = name in ("__code__", "__module__")
        own = functools.partial(getattr, owner) if is_slot else vars(owner).get
        self._read = functools.partial(own, name, _MISSING)
        self._found = self._made = object()

    def apply(self) -> None:
        if (found := self._read()) is not self._found and found is not self._made:
            self._found, self._made = found, self._make(getattr(self._owner, self._name, None))
        setattr(self._owner, self._name, self._made)

    def undo(self, is_forced: bool = False) -> None:
        """Put back what was found. Unless it is forced, that leaves a later patch alone."""
        if is_forced or self._read() is self._made:
            if self._found is _MISSING:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._found)


class _Unbound(functools.partial[Any]):
    """A wrapper that does not become a method when a class keeps it, like a function in C."""

    __wrapped__: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __eq__(self, other: object) -> bool:
        return bool(unwrapped(self) == unwrapped(other))

    def __hash__(self) -> int:
        return hash(unwrapped(self))

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)


def wrapper_of(original: Any, around: Callable[..., Any]) -> Any:
    """A function that looks like `original`, and is `around(original, *arguments, **options)`."""

    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    binds = hasattr(original, "__get__") and not hasattr(original, "__self__")
    made: Any = functools.update_wrapper(wrapper if binds else _Unbound(around, original), original)
    made._stoker_wrappers = (*getattr(original, "_stoker_wrappers", ()), around)
    return made


def unwrapped(value: Any) -> Any:
    """The value itself, or if `wrapper_of` made it, what lies under all such wrappers."""
    is_ours = type(value) is types.FunctionType and value.__globals__ is globals()
    return unwrapped(value.__wrapped__) if is_ours or type(value) is _Unbound else value


def copy_of(function: Any) -> Any:
    """A function with the same code, which no patch of the other's `__code__` reaches."""
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def code_for(function: Any, signature: str, result: str, **values: Any) -> types.CodeType:
    """New code for a function without a closure. It returns the expression `result`.

    It runs in the function's own module, which gets a global for the `values` that it names. As
    constants of the code, they would make `torch.compile` fail.
    """
    plain, namespace = function.__code__, dict[str, Any]()
    function.__globals__[held := f"_stoker_values_{next(_numbers)}"] = tuple(values.values())
    source = f"def {plain.co_name}{signature}: {', '.join(values)} = {held}; return {result}"
    exec(compile(source, plain.co_filename, "exec"), namespace)
    code: types.CodeType = namespace[plain.co_name].__code__
    return code.replace(co_firstlineno=plain.co_firstlineno)


def wrap(
    owner: Any,
    name: str,
    around: Callable[..., Any],
    undo: contextlib.ExitStack | None = None,
    everywhere: bool = False,
) -> None:
    """Make a function `around(original, *arguments, **options)` until `undo` closes, or for good.

    `everywhere` exchanges its code, and not its name. The same `around` is never applied twice.
    """
    function = getattr(owner, name)
    if around in getattr(function, "_stoker_wrappers", ()):
        return
    patch = Patch(owner, name, functools.partial(wrapper_of, around=around))
    if everywhere:
        function = inspect.unwrap(function)  # Another package may have wrapped it first.
        original = functools.update_wrapper(copy_of(function), function)
        del original.__wrapped__
        vars(function).update(vars(wrapper_of(original, around)))  # `inspect` finds the signature.
        call = "(*arguments, **options)", "_around(_original, *arguments, **options)"
        code = code_for(function, *call, _around=around, _original=original)
        patch = Patch(function, "__code__", lambda plain: code)
    patch.apply()
    if undo is not None:
        undo.callback(patch.undo, True)


@contextlib.contextmanager
def attribute_set(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A context in which an attribute has another value."""
    (patch := Patch(owner, name, lambda found: value)).apply()
    try:
        yield
    finally:
        patch.undo(True)


@contextlib.contextmanager
def items_set(mapping: MutableMapping[Any, Any], values: Mapping[Any, Any]) -> Iterator[None]:
    """A context in which a mapping, such as `os.environ`, holds `values`."""
    before = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            mapping.pop(key, None)
        mapping.update(before)
