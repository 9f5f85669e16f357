"""The cache's hooks, in place only while some thread is loading. They act only on such a thread."""

import functools
import types
from collections.abc import Callable
from typing import Any

from stoker._speedups.hooks import Installed
from stoker._speedups.scope import current

# A library's module -> ours, which hooks it.
installed = Installed(
    {
        "builtins": "cache.opening",
        "numpy": "cache.numpy_files",
        "PIL.Image": "cache.pillow",
        "cv2": "cache.opencv",
        "soundfile": "cache.sound_files",
    }
)


def _is_librarys(function: Any, owner: Any) -> bool:
    """Whether it is native code, or was written where its class was."""
    if type(function) is not types.FunctionType:
        return type(function) is types.BuiltinFunctionType
    return bool(function.__globals__.get("__name__") == getattr(owner, "__module__", None))


class _Replacement:
    """A function that stands under another's name. Native functions have no code to swap."""

    def __init__(
        self, owner: Any, name: str, around: Callable[..., Any], may_wrap_any: bool
    ) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._may_wrap_any = may_wrap_any
        self._original = self._hooked = None

    def apply(self) -> None:
        found = getattr(self._owner, self._name)
        if found is not self._original and found is not self._hooked:  # A mock may come and go.
            self._original, self._hooked = found, self._wrap(found)
        setattr(self._owner, self._name, self._hooked)

    def undo(self) -> None:
        if getattr(self._owner, self._name) is self._hooked:
            setattr(self._owner, self._name, self._original)

    def _wrap(self, original: Any) -> Any:
        if not (self._may_wrap_any or _is_librarys(original, self._owner)):
            return original
        around = self._around

        def hooked(*arguments: Any, **options: Any) -> Any:
            if (cache := current.cache) is None:
                return original(*arguments, **options)
            return around(cache, original, *arguments, **options)

        return functools.update_wrapper(
            hooked if hasattr(original, "__get__") else _Native(hooked), original
        )


class _Native(functools.partial[Any]):
    """As a native function, it does not become a method when a class keeps it."""

    __wrapped__: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self

    def __reduce__(self) -> Any:
        return functools.partial, (self.__wrapped__,)


def replace(owner: Any, name: str, around: Callable[..., Any], may_wrap_any: bool = False) -> None:
    """While a thread loads, its calls are `around(cache, original, *arguments, **options)`.

    A patch is left as it is, unless `may_wrap_any` says that `around` always calls it unchanged.
    """
    installed.add(_Replacement(owner, name, around, may_wrap_any))
