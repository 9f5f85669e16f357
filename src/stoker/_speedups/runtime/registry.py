"""The libraries that have speedups. Our module for one is imported only after the library is."""

import importlib
import sys

from stoker._inspect.libraries import trust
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


def declare_hooks() -> None:
    """Declare the hooks of each library that has been imported by now."""
    for library in _waiting.keys() & sys.modules.keys():
        try:
            if name := _waiting.pop(library, None):  # Another thread may have taken it.
                trust(library.partition(".")[0])
                importlib.import_module(f"stoker._speedups.libraries.{name}")
        except Exception as error:  # An optional library may be of any version.
            paths.switched_off[library] = (
                f"The speedups for {library} do not fit the installed versions ({error!r}), "
                "so the library does that work alone."
            )
