"""Whisper's feature extractor in transformers, without the silence that pads its input to 30 s.

The library's own function gets the sound and a little of that silence. Its last column then stands
for the rest, since every frame of zeros has the same features.
"""

from typing import Any

import numpy as np
import torch
from transformers.models.whisper import feature_extraction_whisper

from stoker._speedups.runtime import hooks, scope
from stoker._speedups.runtime.paths import FastPath, are_same
from stoker._speedups.runtime.watches import Calls, CodeWatch

_STEP = 192  # Frames. Few lengths occur, and each is a whole number of any processor's vectors.

_PATH = FastPath("whisper features", "transformers")
_compared: set[Any] = set()  # A matrix product may be summed in another order for another shape.


def _extract(self: Any, waveform: Any, device: Any) -> Any:
    is_plain = type(waveform) is np.ndarray and waveform.dtype == np.float32 and waveform.size
    if not is_plain or device != "cpu" or getattr(self, "dither", 0.0) != 0.0:
        return NotImplemented
    if torch.get_num_threads() > 1:  # Where a thread's share ends, the rounding differs.
        return scope.decline("Whisper's features on several threads")
    hop, length = self.hop_length, waveform.shape[-1]
    step, margin = _STEP * hop, 2 * self.n_fft + 2 * hop
    end = length
    while (less := (end - 1) // step * step) > margin:
        if waveform[..., less - margin : end].view(np.uint32).max():
            break
        end = less
    if end > length - step or not (_WATCH.holds() and _PATH.is_on()):
        return NotImplemented
    head = _EXTRACT(self, waveform[..., :end], device)
    features = np.empty((*head.shape[:-1], length // hop), head.dtype)
    features[..., : head.shape[-1]], features[..., head.shape[-1] :] = head, head[..., -1:]
    features = torch.from_numpy(features).numpy()  # The library's array does not own its memory.
    if (shapes := (waveform.shape, end, hop, self.mel_filters.shape)) not in _compared:
        if not are_same(features, expected := _EXTRACT(self, waveform, device)):
            _PATH.switch_off()
        _compared.add(shapes)
        return expected
    return _PATH.checked(features, lambda: _EXTRACT(self, waveform, device))


_EXTRACT = hooks.hook(
    feature_extraction_whisper, "WhisperFeatureExtractor._torch_extract_fbank_features", _extract
)
_WATCH = CodeWatch(Calls((_EXTRACT,), inside=()))
