"""`stoker.install()`: torch's DataLoader class makes stoker's loaders.

No name is rebound. The class itself is changed, so it does not matter how or when it was
imported, and every `isinstance` check against it still holds.
"""

import functools
import inspect
import json
import os
from typing import Any

from stoker._launch.hooks import after_import

HOOK = f"{__name__}:hook"
OPTIONS_VARIABLE = "STOKER_RUN_OPTIONS"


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


def run_options() -> dict[str, Any]:
    """The flags that `stoker run` was given."""
    return json.loads(os.environ.get(OPTIONS_VARIABLE) or "{}")


@functools.cache
def _take_over(stock: Any) -> None:
    # `adoption` is imported at the first loader: torch may be loading as part of stoker itself.
    stock_iter = stock.__iter__

    def new(kind: Any, /, *arguments: Any, **options: Any) -> Any:
        from stoker._integrations.adoption import class_to_make

        kind = class_to_make(kind)
        make = super(stock, kind).__new__
        return make(kind) if make is object.__new__ else make(kind, *arguments, **options)

    @functools.wraps(stock_iter)
    def iterate(loader: Any) -> Any:
        from stoker._integrations.adoption import iterate_adopted

        return iterate_adopted(loader, stock_iter)

    new.__signature__ = inspect.signature(stock.__init__)  # type: ignore[attr-defined]
    stock.__new__ = staticmethod(new)
    stock.__iter__ = iterate
