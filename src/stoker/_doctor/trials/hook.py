"""The hook that stops a script where it first asks for batches, and tries its loaders out there.

A call that is stopped never returns and never raises, so no more of the script runs, not even a
`finally`. The command reads the results from a folder, and then kills every process.
"""

import contextlib
import importlib
import os
import signal
import sys
import threading
import time
import weakref
from typing import Any, NoReturn

from stoker._doctor import trace
from stoker._doctor.trials import lightning
from stoker._doctor.trials.old_files import OldFiles
from stoker._inspect.callers import calling_line
from stoker._inspect.wrappers import dataset_name
from stoker._launch.exit_report import say
from stoker._launch.hooks import after_import
from stoker._util.patching import wrap

HOOK = f"{__name__}:hook"
FOLDER_VARIABLE, TASK_VARIABLE = "STOKER_TRIALS", "STOKER_TRIALS_TASK"
START_VARIABLE = "STOKER_TRIALS_START"
_HEAD_START = 15.0  # For rank 0, which may be on another host, or wait for the other ranks.

_made: "weakref.WeakKeyDictionary[Any, tuple[str, int]]" = weakref.WeakKeyDictionary()
_this_thread = threading.local()


def mark_of(folder: str, pid: int) -> str:
    """The file that shows that the hook is in a process."""
    return os.path.join(folder, f"{pid}.hooked")


def hook() -> None:
    _mark()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_mark)
    after_import("torch", _watch_torch)
    after_import("stoker._loader.data_loader", _watch_stokers_loader)
    after_import("stoker._loader.zip", _watch_zip)
    lightning.watch(os.environ[FOLDER_VARIABLE])
    OldFiles(os.environ[FOLDER_VARIABLE], int(os.environ[START_VARIABLE])).protect()


def _mark() -> None:
    with contextlib.suppress(OSError):
        open(mark_of(os.environ.get(FOLDER_VARIABLE, os.devnull), os.getpid()), "w").close()


def _watch_torch() -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    loaders = torch.utils.data.dataloader
    wrap(loaders.DataLoader, "__setattr__", _create)
    wrap(loaders._BaseDataLoaderIter, "__init__", _begin_on_torch)
    # A script may also train or save before it needs any loader.
    wrap(torch.autograd, "backward", _backward)
    register_optimizer_step_pre_hook(lambda *_: _stop("began to train"))
    wrap(torch.serialization, "save", _save)
    torch.save = torch.serialization.save


def _watch_stokers_loader() -> None:
    wrap(sys.modules["stoker._loader.data_loader"].DataLoader, "_stoker_begin_epoch", _begin)


def _watch_zip() -> None:
    wrap(sys.modules["stoker._loader.zip"].Zip, "__iter__", _begin_zip)


def _create(original: Any, loader: Any, name: str, value: Any) -> None:
    original(loader, name, value)
    if name == "dataset" and not hasattr(_this_thread, "is_trying"):
        _made[loader] = calling_line()


def _begin_on_torch(original: Any, iterator: Any, loader: Any, *more: Any, **options: Any) -> None:
    _stop("asked for its first batch", loader)
    original(iterator, loader, *more, **options)


def _begin(original: Any, loader: Any) -> Any:
    _stop("asked for its first batch", loader)
    return original(loader)


def _begin_zip(original: Any, zipped: Any) -> Any:
    _stop("asked for its first batch", *zipped._loaders)
    return original(zipped)


def _backward(original: Any, *arguments: Any, **options: Any) -> None:
    _stop("began to train")
    original(*arguments, **options)


def _save(original: Any, obj: Any, f: Any, *more: Any, **options: Any) -> None:
    """A new file is written, since the script may be preparing its data."""
    if isinstance(f, str | os.PathLike) and os.path.isfile(f) and os.path.getsize(f):
        say(f"stoker: this is a trial, so torch.save leaves {os.fspath(f)} as it is.")
    else:
        original(obj, f, *more, **options)


def _stop(event: str, *iterated: Any) -> None:
    """It returns only to the trials themselves, and to their workers."""
    from torch.utils.data import get_worker_info

    if hasattr(_this_thread, "is_trying") or get_worker_info() is not None:
        return
    _this_thread.is_trying, folder = True, os.environ[FOLDER_VARIABLE]
    try:
        _mute_signal_handlers()
        if _is_chosen(folder):
            file, line = calling_line()
            _try_all(folder, iterated, f"{event} ({os.path.basename(file)}:{line})")
    except BaseException as error:
        text = f"a loader could not be tried out: {trace.error_text(error)}"
        trace.send(folder, "ended", {"error": text})
    finally:
        _wait_for_the_end(folder)


def _mute_signal_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            # On SIGCHLD, torch reports a worker that has died.
            if callable(handler) and number != getattr(signal, "SIGCHLD", None):
                signal.signal(number, lambda *_: None)


def _is_chosen(folder: str) -> bool:
    """One thread of one process does the trials."""
    from stoker._sampling.samplers import rank_and_world

    time.sleep(_HEAD_START if rank_and_world()[0] else 0)
    try:
        os.mkdir(os.path.join(folder, "chosen"))
    except FileExistsError:
        return False
    return True


def _try_all(folder: str, iterated: tuple[Any, ...], stop: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    loaders = _distinct([*iterated, *_made])
    if not loaders:
        text = f"the script {stop} without a DataLoader of torch's, and was stopped there"
        return trace.send(folder, "ended", {"error": text})
    trace.send(folder, "begun", {})
    task = importlib.import_module(f"{__package__}.{os.environ[TASK_VARIABLE]}")
    for result in task.try_out({_name(one, loaders): one for one in loaders}):
        trace.send(folder, "result", result | {"stop": stop})
    trace.send(folder, "ended", {})


def _wait_for_the_end(folder: str) -> NoReturn:
    """The command kills this process. One that it has missed goes when the folder does."""
    while True:
        with contextlib.suppress(BaseException):
            while os.path.isdir(folder):
                time.sleep(0.5)
            os._exit(1)


def _distinct(loaders: list[Any]) -> list[Any]:
    """Without a framework's copies, and what only imitates a DataLoader, as fastai's does."""
    found: list[tuple[Any, Any]] = []
    for loader in loaders:
        if "batch_sampler" in vars(loader):
            size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            key = id(loader.dataset), loader.collate_fn, size
            if all(key != other for other, _ in found):
                found.append((key, loader))
    return [loader for _, loader in found]


def _name(loader: Any, loaders: list[Any]) -> str:
    def plain(one: Any) -> str:
        file, line = _made.get(one) or calling_line()
        return f"{dataset_name(one.dataset)} ({os.path.basename(file)}:{line})"

    alike = [one for one in loaders if plain(one) == plain(loader)]
    return plain(loader) + (f" #{alike.index(loader) + 1}" if len(alike) > 1 else "")
