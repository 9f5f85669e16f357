"""`stoker.install()`: torch's DataLoader class makes stoker's loaders.

No name is rebound. The class itself is changed, so it does not matter how or when it was
imported, and every `isinstance` check against it still holds.
"""

import functools
import inspect
from typing import Any

from stoker._launch.hooks import after_import
from stoker._util.patching import wrap

HOOK = f"{__name__}:hook"


def install() -> None:
    """From here on, torch's DataLoader and its subclasses run on stoker's engine.

    That includes names that are already imported and loaders that already exist. It holds for this
    process and its forks; `stoker run` reaches every process of a job.
    """
    from torch.utils.data import DataLoader

    _take_over(DataLoader)


def hook() -> None:
    """Run as each interpreter under `stoker run` starts."""
    after_import("torch", install)


@functools.cache
def _take_over(stock: Any) -> None:
    # `adoption` is imported at the first loader: torch may be loading as part of stoker itself.
    def new(kind: Any, /, *arguments: Any, **options: Any) -> Any:
        from stoker._integrations.adoption import class_to_make

        kind = class_to_make(kind)
        make = super(stock, kind).__new__
        return make(kind) if make is object.__new__ else make(kind, *arguments, **options)

    def iterate(stock_iter: Any, loader: Any) -> Any:
        from stoker._integrations.adoption import iterate_adopted

        return iterate_adopted(loader, stock_iter)

    new.__signature__ = inspect.signature(stock.__init__)  # type: ignore[attr-defined]
    stock.__new__ = staticmethod(new)
    wrap(stock, "__iter__", iterate)
