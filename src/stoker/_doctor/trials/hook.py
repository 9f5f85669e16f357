"""The hook that finds a script's loaders, and tries each one out when the first is iterated.

The script itself runs on. Each step is a message in the folder that the command reads.
"""

import importlib
import os
import sys
import weakref
from typing import Any

from stoker._doctor import trace
from stoker._inspect.callers import calling_line
from stoker._launch.hooks import after_import
from stoker._util.patching import wrap

HOOK = f"{__name__}:hook"
FOLDER_VARIABLE, TASK_VARIABLE = "STOKER_TRIALS", "STOKER_TRIALS_TASK"

_made: "weakref.WeakKeyDictionary[Any, tuple[str, int]]" = weakref.WeakKeyDictionary()
_tried: list[tuple[Any, Any, Any]] = []
_is_trying = False


def hook() -> None:
    after_import("torch", _watch_loaders)


def _watch_loaders() -> None:
    from torch.utils.data import DataLoader

    wrap(DataLoader, "__setattr__", _create)
    wrap(sys.modules[DataLoader.__module__]._BaseDataLoaderIter, "__init__", _begin)


def _create(original: Any, loader: Any, name: str, value: Any) -> None:
    original(loader, name, value)
    if name == "dataset" and not _is_trying:
        _made[loader] = calling_line()
        if hasattr(type(loader), "_stoker_begin_epoch"):
            wrap(type(loader), "_stoker_before_iter", _before_iter)


def _begin(original: Any, iterator: Any, loader: Any, *more: Any, **options: Any) -> None:
    _try_all(loader)
    original(iterator, loader, *more, **options)


def _before_iter(original: Any, loader: Any) -> None:
    _try_all(loader)
    original(loader)


def _try_all(iterated: Any) -> None:
    global _is_trying
    from torch.utils.data import get_worker_info

    from stoker._sampling.samplers import rank_and_world

    if _is_trying or get_worker_info() is not None or rank_and_world()[0]:
        return
    _is_trying, folder = True, os.environ[FOLDER_VARIABLE]
    try:
        if pending := [one for one in [iterated, *_made] if _is_new(one)]:
            task = importlib.import_module(f"{__package__}.{os.environ[TASK_VARIABLE]}")
            trace.send(folder, "begun", {})
            for result in task.try_out({_name(one, pending): one for one in pending}):
                trace.send(folder, "result", result)
            trace.send(folder, "ended", {})
    except Exception as error:
        trace.send(folder, "ended", {"error": trace.error_text(error)})
    finally:
        _is_trying = False


def _is_new(loader: Any) -> bool:
    """A framework's copy of a loader, or one made anew for each epoch, is not tried again."""
    if "batch_sampler" not in vars(loader):  # It only imitates a DataLoader, as fastai's does.
        return False
    sizes = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if any(d is loader.dataset and (c, b) == (loader.collate_fn, sizes) for d, c, b in _tried):
        return False
    _tried.append((loader.dataset, loader.collate_fn, sizes))
    return True


def _name(loader: Any, pending: list[Any]) -> str:
    def plain(one: Any) -> str:
        file, line = _made.get(one) or calling_line()
        return f"{type(one.dataset).__name__} ({os.path.basename(file)}:{line})"

    alike = [one for one in pending if plain(one) == plain(loader)]
    return plain(loader) + (f" #{alike.index(loader) + 1}" if len(alike) > 1 else "")
