"""The libraries that have speedups. Our module for one is imported only after the library is."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterable

from stoker._inspect.libraries import trust
from stoker._launch.hooks import after_import
from stoker._speedups.runtime import paths

# A library's module, and the module in `libraries/` that declares its hooks.
LIBRARIES = {
    "builtins": "python",
    "numpy": "numpy",
    "torch": "torch.files",
    "PIL.Image": "pillow",
    "torchvision.transforms": "torchvision.v1",
    "torchvision.transforms.v2": "torchvision.v2",
    "transformers.image_processing_backends": "transformers",
    "torchvision.io": "torchvision.decoders",
    "nibabel": "nibabel",
    "h5py": "h5py",
    "cv2": "opencv",
    "soundfile": "soundfile",
    "librosa.core.audio": "librosa",
    "torchcodec": "torchcodec",
    "decord": "decord",
    "av": "av.decoding",
    "torchaudio": "torchaudio",
    "transformers.models.whisper.feature_extraction_whisper": "whisper",
}
_waiting = dict(LIBRARIES)
# Samples often import these themselves, and may at once open a decoder that they keep. True if the
# import is slow, and harmless in the training process, from which workers can inherit it.
_IMPORTED_LATE = {
    **dict.fromkeys(("torchvision", "torchcodec", "librosa.core.audio"), True),
    **dict.fromkeys(("decord", "av"), False),
}
# Each of those that a fork has imported, with the process that it could have inherited it from.
missed_imports: list[tuple[str, int]] = []


def declare_hooks() -> None:
    """Declare the hooks of each library that has been imported by now."""
    for library in _waiting.keys() & sys.modules.keys():
        _declare(library)
    _follow_imports()


def _declare(library: str) -> None:
    try:
        if name := _waiting.pop(library, None):  # Another thread may have taken it.
            trust(library.partition(".")[0])
            importlib.import_module(f"stoker._speedups.libraries.{name}")
    except Exception as error:  # An optional library may be of any version.
        paths.switched_off[library] = (
            f"The speedups for {library} do not fit the installed versions ({error!r}), "
            "so the library does that work alone."
        )


@functools.cache
def _follow_imports() -> None:
    def imported(library: str, process: int = os.getpid()) -> None:
        _declare(library)
        if _IMPORTED_LATE[library] and process != os.getpid():
            missed_imports.append((library, process))

    for library in _IMPORTED_LATE.keys() - sys.modules.keys():
        after_import(library, functools.partial(imported, library))


def import_for_workers(missed: Iterable[tuple[str, int]]) -> None:
    """Import what this process's forks had to, so that those of the next epoch need not."""
    for library, process in missed:
        if process == os.getpid():
            with contextlib.suppress(Exception):  # They can go on importing it themselves.
                importlib.import_module(library)
