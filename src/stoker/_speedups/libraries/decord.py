"""decord's `VideoReader` through the cache.

Its Python code all runs. It gets a stand-in for the native reader's handle, and each native
function that takes the handle is wrapped, so that it hands its calls to the stand-in.
"""

import ctypes
import functools
from typing import Any

import decord
import numpy as np
from decord import ndarray, video_reader

from stoker._file_cache.client import CacheClient
from stoker._file_cache.results import Kept
from stoker._speedups.media import files
from stoker._speedups.media.checks import CachedPath
from stoker._speedups.media.frames import LazyVideo, NotKept
from stoker._speedups.runtime import hooks
from stoker._speedups.runtime.paths import are_same
from stoker._util.patching import wrap

_PREFIX = "_CAPI_VideoReader"
_NATIVE = {
    name.removeprefix(_PREFIX): function
    for name, function in vars(video_reader).items()
    if name.startswith(_PREFIX)
}
_CPU = 1


class _OwnedReader(ctypes.c_void_p):
    """A native reader that is freed with its last reference."""

    def __del__(self, free: Any = _NATIVE["Free"]) -> None:
        free(self)


class DecordReader(LazyVideo):
    """The stand-in for the handle."""

    path = CachedPath("cached decord", "decord")
    _next: int | None = 0  # The frame that `next` gives, if that is known.
    _has_sought = False  # Whether the last call was `seek_accurate`.
    _sought: int | None = None  # Where `seek_accurate` has been asked to go, and has not gone yet.

    def is_fit(self, head: bytes) -> bool:
        # In AVI files, decord itself gives other frames now and then.
        return super().is_fit(head) and not head.startswith(b"RIFF")

    def survey(self) -> tuple[list[int], int, int, Any]:
        keys = self.call("GetKeyIndices").asnumpy().tolist()
        pixels = self.decode(self.spare(), 0)[0]
        return keys, self.call("GetFrameCount"), pixels.nbytes, None

    def decode(self, decoder: Any, index: int) -> tuple[Any, Any]:
        # As a batch, which is stricter about a frame's shape than `next` is.
        return _NATIVE["GetBatch"](decoder, ndarray.array(np.array([index], np.int64))).asnumpy()[
            0
        ], None

    def are_same(self, ours: Any, theirs: Any) -> bool:
        return ours.shape == theirs.shape and are_same(ours.asnumpy(), theirs.asnumpy())

    def call(self, name: str, *arguments: Any) -> Any:
        sought = None

        def call(decoder: Any) -> Any:
            if sought is not None:
                _NATIVE["SeekAccurate"](decoder, sought)
            return _NATIVE[name](decoder, *arguments)

        if name == "Free":
            return None
        if name in ("GetFrameCount", "GetAverageFPS"):
            return self.fact(name, call)
        if name in ("GetKeyIndices", "GetFramePTS"):
            return ndarray.array(self.fact(name, lambda decoder: call(decoder).asnumpy()))
        # After a rough seek, or one whose frame is not taken, decord may give other frames.
        is_rewind = name == "Seek" and arguments == (0,)
        is_rough = name in ("Seek", "SkipFrames") and not is_rewind
        if is_rough or (self._has_sought and name != "NextFrame"):
            self.is_served = False
        self._has_sought = name == "SeekAccurate"
        if is_rewind and self.is_served:
            self.skip(call, call, -1)
            self._next = 0
            return True
        if self._has_sought and self._is_kept(*arguments):
            self._sought = self._next = int(arguments[0])
            return True
        sought, self._sought = self._sought, None
        position, self._next = self._next, None
        if name == "NextFrame" and position is not None:
            asked, shape = [position], ()
        elif name == "GetBatch" and len(arguments[0].shape) == 1:
            asked, shape = arguments[0].asnumpy().tolist(), arguments[0].shape
        else:
            result = self.run(call)
            self._next = int(arguments[0]) if name == "SeekAccurate" and result else None
            return result
        decoded = list(dict.fromkeys(asked))
        result = self.serve(call, lambda _: decoded, lambda kept: _assemble(kept, asked, shape))
        if decoded and result.shape:
            self._next = decoded[-1] + 1
        return result

    def _is_kept(self, index: Any) -> bool:
        if (cache := self.cache()) is None or not isinstance(index, int | np.integer):
            return False
        try:
            return self.path.is_on() and bool(self.frame(cache, int(index)))
        except NotKept:
            return False


def _assemble(frames: dict[int, Kept], asked: list[int], shape: tuple[int, ...]) -> Any:
    first = frames[asked[0]]
    result = ndarray.empty((*shape, *first.shape), "uint8")
    size, address = first.shape[0] * first.strides[0], result.handle.contents.data
    for row, index in enumerate(asked):
        memory = (ctypes.c_char * size).from_address(address + row * size)
        if frames[index].shape != first.shape or not frames[index].read_into(memory):
            raise NotKept
    return result


def _hand_over(name: str, original: Any, handle: Any, *arguments: Any) -> Any:
    if type(handle) is DecordReader:
        return handle.call(name, *arguments)
    return None if name == "Free" and type(handle) is _OwnedReader else original(handle, *arguments)


@functools.cache
def _wrap_native_functions() -> None:
    """For good, since a reader may outlive its sample."""
    for name in _NATIVE.keys() - {"GetVideoReader"}:
        wrap(video_reader, _PREFIX + name, functools.partial(_hand_over, name))


def _get_reader(cache: CacheClient, original: Any, uri: Any, *settings: Any) -> Any:
    def create(file: Any) -> Any:
        rest = settings
        if hasattr(file, "read"):  # The path's file, which has been removed or replaced since.
            file, rest = bytearray(file.read()), (*settings[:-2], 2, settings[-1])
        handle = original(file, *rest)
        return handle and _OwnedReader(handle.value)

    is_plain = type(uri) in (str, bytearray) and all(type(one) in (int, str) for one in settings)
    if not is_plain or settings[0] != _CPU or (source := files.source_of(cache, uri)) is None:
        return original(uri, *settings)
    _wrap_native_functions()
    return DecordReader(uri, source, ("decord", decord.__version__, settings), create).start(cache)


hooks.reader(video_reader, f"{_PREFIX}GetVideoReader", _get_reader, wraps_any=True)
