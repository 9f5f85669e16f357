"""The edit that fits the library in which loading spends its time."""

import linecache
import re
from collections import Counter

from stoker._doctor.findings.costs import Costs

_LARGE_PART = 0.3  # Of the loading that was seen.
_ONCE = "do its work once ahead of training (stoker.cached)"
# What the library's function or the user's line looks like, and what helps there.
_REMEDIES = {
    r"^(h5py|tables|zarr|netCDF4)\.": (
        "A compressed chunk is inflated whole to read any part of it. Store smaller chunks, of one "
        "sample each, as with chunks=(1, *sample_shape), or store the data uncompressed."
    ),
    r"^(soundfile\.|librosa\.core\.audio\.|torchaudio\..*load|scipy\.io\.wavfile)": (
        "If a sample uses part of a recording, read only that part: with start and frames in "
        "soundfile, offset and duration in librosa, or frame_offset and num_frames in torchaudio. "
        "Store the recordings at the rate that the model takes, so that none is resampled."
    ),
    r"(?i)tokeniz|^(sentencepiece|tiktoken)\.": (
        "Tokenize once ahead of training, with stoker.cached or a Hugging Face dataset's map. Or "
        "give a fast tokenizer the whole batch, in collate_fn."
    ),
    r"^(torchcodec|av|decord)\.|Video(Decoder|Reader)|get_frames?_": (
        "A frame costs all the frames back to its keyframe. Encode the videos once at the size "
        "that the model takes, with frequent keyframes, as with ffmpeg -g 16."
    ),
    r"^(nibabel|SimpleITK)\.": (
        "A compressed volume is inflated whole. Store it uncompressed, and read only the patch, as "
        "image.dataobj[x0:x1, y0:y1, z0:z1] does."
    ),
    r"^(torchvision|torchaudio|monai)\.(transforms|functional)|^(albumentations|kornia)\.": (
        f"Make the costliest transform cheaper, {_ONCE} if it draws nothing, or move it to the "
        "device."
    ),
}
GENERAL = f"Make the hottest line cheaper, or {_ONCE}."


def remedy(costs: Costs) -> str | None:
    remedies = {r"^datasets\.": costs.loader.info["nested_lists"], **_REMEDIES}
    seen: Counter[str | None] = Counter()
    for one, weight in costs.share.lines.items():
        # A call into native code has no frame, so there the user's own line has to tell.
        text = one.calls or linecache.getline(one.file, one.line)
        seen[next((fix for sign, fix in remedies.items() if re.search(sign, text)), None)] += weight
    large = (fix for fix, weight in seen.most_common() if weight >= _LARGE_PART * seen.total())
    return next(filter(None, large), None)
