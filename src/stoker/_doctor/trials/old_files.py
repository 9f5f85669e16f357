"""Keeps a script on trial from changing the files that were there before it began.

What it writes to one goes to a stand-in in the trial's folder, which `open` reads from then on.
"""

import builtins
import contextlib
import functools
import hashlib
import io
import os
import re
import shutil
import stat
import sys
from typing import Any

from stoker._launch.hooks import after_import

# Devices, locks and caches, which other programs share and which hold nobody's results.
_FREE = re.compile(r"^/(proc|sys|dev(?!/shm))/|[/\\](__pycache__|\.cache)[/\\]|\.stoker-|\.lock$")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC


class OldFiles:
    """The guard of one process. `began` is the time of the trial's start, in nanoseconds."""

    def __init__(self, folder: str, began: int) -> None:
        self._folder, self._began = folder, began
        self._removed: tuple[str, ...] = ()  # Folders that the script takes to be gone.

    def protect(self) -> None:
        hooks: list[tuple[Any, list[str], Any]] = [
            (io, ["open"], self._open),
            (os, ["open"], self._open),
            (os, ["rename", "replace"], self._rename),
            (os, ["remove", "unlink", "rmdir", "truncate"], self._remove),
            (shutil, ["rmtree"], self._remove),
            (os, ["mkdir"], self._mkdir),
        ]
        for owner, names, around in hooks:
            for name in names:  # Unlike a function, a partial does not become a method.
                original = getattr(owner, name)
                hook = functools.partial(around, original)
                setattr(owner, name, functools.update_wrapper(hook, original))
        builtins.open = io.open
        # Python 3.10's pathlib took these functions when it was imported.
        if accessor := getattr(sys.modules.get("pathlib"), "_normal_accessor", None):
            taken = ("rename", "replace", "unlink", "rmdir", "mkdir")
            vars(accessor).update({name: getattr(os, name) for name in taken}, open=io.open)
        for module in ("safetensors.torch", "safetensors.numpy"):  # They write in native code.
            after_import(module, functools.partial(self._adapt_safetensors, module))
        sys.addaudithook(self.refuse)

    def _stand_in(self, path: Any) -> str:
        whole = os.fsencode(os.path.abspath(path))
        return os.path.join(self._folder, hashlib.sha256(whole).hexdigest() + ".stand-in")

    def _is_old(self, path: Any) -> bool:
        try:
            status, whole = os.stat(os.fspath(path)), os.path.abspath(os.fsdecode(path))
        except (OSError, TypeError, ValueError):
            return False
        if not (stat.S_ISREG(status.st_mode) and status.st_size) or _FREE.search(whole):
            return False
        return status.st_ctime_ns < self._began or os.path.exists(self._stand_in(path))

    def _holds_old(self, path: Any) -> bool:
        """Whether to remove or replace `path` would lose an old file."""
        if isinstance(path, int) or os.path.islink(path):
            return False
        inside = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        return self._is_old(path) or any(map(self._is_old, inside))

    def _current(self, path: Any) -> Any:
        with contextlib.suppress(OSError, TypeError):
            if os.path.exists(stand_in := self._stand_in(path)):
                return stand_in
        return path

    def _open(self, original: Any, *arguments: Any, **options: Any) -> Any:
        path = arguments[0] if arguments else options.pop("file", options.pop("path", None))
        how = arguments[1] if arguments[1:] else options.get("flags", options.get("mode", "r"))
        letters, flags = (set(how), 0) if isinstance(how, str) else (set(), how)
        if options.get("dir_fd") is None:
            is_writing = letters & set("wa+") or (flags & _WRITING and not flags & os.O_EXCL)
            if (current := self._current(path)) is path and is_writing and self._is_old(path):
                current = self._stand_in(path)
                if "w" in letters or flags & os.O_TRUNC:
                    open(current, "w").close()
                else:
                    shutil.copyfile(path, current)
            path = current
        return original(path, *arguments[1:], **options)

    def _rename(self, original: Any, src: Any, dst: Any, **options: Any) -> None:
        if not (self._holds_old(src) or self._holds_old(dst)):
            return original(src, dst, **options)
        if os.path.isdir(src):
            return self._remove(shutil.rmtree, src)
        shutil.copyfile(src, dst)
        return self._remove(os.remove, src)

    def _remove(self, original: Any, path: Any, *more: Any, **options: Any) -> None:
        if options.get("dir_fd") is not None or not self._holds_old(path):
            original(path, *more, **options)
        else:
            self._removed += (os.path.join(os.path.abspath(os.fsdecode(path)), ""),)

    def _mkdir(self, original: Any, path: Any, *more: Any, **options: Any) -> None:
        whole = os.path.join(os.path.abspath(os.fsdecode(path)), "")
        if not (whole.startswith(self._removed) and os.path.isdir(path)):
            original(path, *more, **options)

    def _adapt_safetensors(self, module: str) -> None:
        members = vars(sys.modules[module])
        original = members["serialize_file"]

        def save(data: Any, filename: Any, *more: Any, **options: Any) -> None:
            path = self._stand_in(filename) if self._is_old(filename) else filename
            original(data, path, *more, **options)

        members["serialize_file"] = save

    def refuse(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, which also sees the calls that come by another way, as `io.FileIO`'s."""
        if event == "open":
            paths = arguments[:1] if arguments[2] & _WRITING else ()
            paths = () if arguments[2] & os.O_EXCL else paths
        elif event == "os.rename" or (event == "os.remove" and arguments[1] == -1):
            paths = tuple(p for p in arguments[:2] if p != -1 and not os.path.islink(p))
        else:
            return
        for path in filter(self._is_old, paths):
            raise PermissionError(f"this is a trial of stoker's, which leaves {path} as it is")
