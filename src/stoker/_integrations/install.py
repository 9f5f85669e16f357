"""`stoker.install()`: torch's DataLoader class makes stoker's loaders.

No name is rebound. The class itself is changed, so it does not matter how or when it was
imported, and every `isinstance` check against it still holds.
"""

import functools
import inspect
import sys
from typing import Any

from stoker._launch import exit_report
from stoker._launch.hooks import after_import
from stoker._launch.options import is_disabled, run_options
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
    exit_report.expect_loaders()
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

    def begin(original: Any, iterator: Any, loader: Any, *more: Any, **options: Any) -> None:
        from stoker._loader.stock_engine import attach

        original(iterator, loader, *more, **options)
        attach(iterator, loader)

    def assign(original: Any, loader: Any, name: str, value: Any) -> None:
        from stoker._integrations.workers_flag import overrule

        original(loader, name, overrule(loader, name, value, run_options()["workers"]))

    if "workers" in run_options() and not is_disabled():
        wrap(stock, "__setattr__", assign)
    wrap(sys.modules[stock.__module__]._BaseDataLoaderIter, "__init__", begin)
    new.__signature__ = inspect.signature(stock.__init__)  # type: ignore[attr-defined]
    stock.__new__ = staticmethod(new)
    wrap(stock, "__iter__", iterate)
