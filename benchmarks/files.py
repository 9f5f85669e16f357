"""The jobs' files, which are made on first use under $STOKER_WORKLOADS, or else the temp folder."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

ROOT = Path(os.environ.get("STOKER_WORKLOADS", Path(tempfile.gettempdir(), "stoker-workloads")))
IMAGENET_FILES = 3072


def _picture(rng: np.random.Generator, width: int, height: int) -> Image.Image:
    """Smooth colour plus grain, which compresses about as a photograph does."""
    coarse = Image.fromarray(rng.integers(0, 256, (height // 16, width // 16, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    grain = rng.integers(-16, 17, (height, width, 1))
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def _write_documents(folder: Path, rng: np.random.Generator) -> None:
    for n in range(8):
        _picture(rng, 768, 1024).save(folder / f"page{n}.jpg", quality=80)
    for source in range(21):
        (folder / f"set{source:02}").mkdir()
        rows = (
            {"file_name": f"../page{n % 8}.jpg", "tokens": [source, n] + [0] * 62}
            for n in range(40 + 4 * source)
        )
        text = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"set{source:02}" / "metadata.jsonl").write_text(text, encoding="utf-8")


def _write_tensors(folder: Path, rng: np.random.Generator) -> None:
    for n in range(512):
        image = torch.from_numpy(rng.random((3, 320, 320), dtype=np.float32))
        torch.save(image, folder / f"{n:04}.pt")


def _write_features(folder: Path, rng: np.random.Generator) -> None:
    (folder / "audio").mkdir()
    (folder / "image").mkdir()
    count = 16_384
    for n in range(count):
        np.save(folder / f"audio/q{n}.npy", rng.random((1, 768), dtype=np.float32))
    for n in range(count // 4):
        np.save(folder / f"image/{n}.npy", rng.random((1, 2048), dtype=np.float32))
    lines = (f"q{n}\tOù est l'objet n° {n} ?\t{n // 4}\t{n % 3000}\n" for n in range(count))
    (folder / "questions.tsv").write_text("".join(lines), encoding="utf-8")


def _write_clips(folder: Path, rng: np.random.Generator) -> None:
    for clip in range(4):
        (folder / f"clip{clip}").mkdir()
        scene = _picture(rng, 448 + 150, 256)
        for t in range(150):
            scene.crop((t, 0, t + 448, 256)).save(folder / f"clip{clip}/{t:03}.jpg", quality=90)


def _write_photos(folder: Path, rng: np.random.Generator) -> None:
    for n in range(512):
        (folder / str(n % 8)).mkdir(exist_ok=True)
        size = (500, 375) if n % 4 else (375, 500)
        _picture(rng, *size).save(folder / f"{n % 8}/{n}.jpg", quality=92)


def _write_imagenet(folder: Path, rng: np.random.Generator) -> None:
    """As a sample of ImageNet is made up: three in four 4:4:4, a few grey, a few large."""
    sizes = [(500, 375)] * 5 + [(500, 333)] * 2 + [(375, 500), (333, 500), (400, 300)]
    for n in range(IMAGENET_FILES):
        path = folder / f"class{n % 16:02}" / f"{n}.JPEG"
        path.parent.mkdir(exist_ok=True)
        picture = _picture(rng, *((1600, 1200) if n % 100 == 7 else sizes[n % 10]))
        picture = picture.convert("L") if n % 50 == 3 else picture
        picture.save(path, quality=92, subsampling=0 if n % 4 else 2)


def _write_decoded(folder: Path, rng: np.random.Generator) -> None:
    for n in range(256):
        size = (250, 188) if n % 4 else (188, 250)
        np.save(folder / f"{n}.npy", np.asarray(_picture(rng, *size)))


def _write_cameras(folder: Path, rng: np.random.Generator) -> None:
    import av

    for name in ("top", "wrist"):
        scene = np.asarray(_picture(rng, 640 + 384, 480))
        with av.open(str(folder / f"{name}.mp4"), "w") as file:
            options = {"g": "2", "crf": "30"}
            stream = file.add_stream(
                "libx264", 30, options, width=640, height=480, pix_fmt="yuv420p"
            )
            for t in range(768):
                view = np.ascontiguousarray(scene[:, t // 2 : t // 2 + 640])
                file.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
            file.mux(stream.encode())


def _write_streets(folder: Path, rng: np.random.Generator) -> None:
    for n in range(24):
        coarse = Image.fromarray(rng.integers(0, 256, (32, 64, 3), dtype=np.uint8))
        smooth = np.asarray(coarse.resize((2048, 1024), Image.Resampling.BICUBIC))
        scene = smooth + rng.integers(-2, 3, (1024, 2048, 1))
        Image.fromarray(scene.clip(0, 255).astype(np.uint8)).save(folder / f"scene{n}.png")
        Image.fromarray(smooth[..., 0] // 14).save(folder / f"mask{n}.png")


def _write_videos(folder: Path, rng: np.random.Generator) -> None:
    import av

    for n in range(12):
        scene = np.asarray(_picture(rng, 456 + 300, 256 + 150))
        with av.open(str(folder / f"{n}.mp4"), "w") as file:
            stream = file.add_stream("libx264", rate=30, width=456, height=256, pix_fmt="yuv420p")
            for t in range(300):
                view = scene[t // 2 : t // 2 + 256, t : t + 456] + rng.integers(
                    -4, 5, (256, 456, 1)
                )
                frame = av.VideoFrame.from_ndarray(view.clip(0, 255).astype(np.uint8), "rgb24")
                file.mux(stream.encode(frame))
            file.mux(stream.encode())


def _write_speech(folder: Path, rng: np.random.Generator) -> None:
    import soundfile

    for n in range(128):
        time = np.arange(44_100 * int(rng.integers(3, 15))) / 44_100
        voice = sum(np.sin(2 * np.pi * rng.uniform(90, 900) * time) for _ in range(4))
        wave = 0.1 * voice * np.sin(3 * time) ** 2 + 0.004 * rng.standard_normal(len(time))
        soundfile.write(folder / f"{n}.flac", wave, 44_100)


def _write_scans(folder: Path, rng: np.random.Generator) -> None:
    import nibabel

    x, y, _ = np.ogrid[-1:1:256j, -1:1:256j, 0:128]
    for n in range(8):
        tissue = rng.normal(40, 25, (256, 256, 128))
        scan = np.where(x**2 + 1.5 * y**2 < 0.8, tissue, -1024).astype(np.int16)
        nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), folder / f"{n}.nii.gz")


def _write_runs(folder: Path, rng: np.random.Generator) -> None:
    import h5py

    fields = rng.standard_normal((256, 4, 128, 128), dtype=np.float32).cumsum(-1).round(2)
    with h5py.File(folder / "run.h5", "w") as file:
        file.create_dataset("fields", data=fields, chunks=(1, 4, 128, 128), compression="gzip")


def _write_tiles(folder: Path, rng: np.random.Generator) -> None:
    for n in range(8192):
        (folder / str(n % 10)).mkdir(exist_ok=True)
        _picture(rng, 32, 32).save(folder / f"{n % 10}/{n}.png")


_WRITERS = {
    "documents": _write_documents,
    "tensors": _write_tensors,
    "features": _write_features,
    "clips": _write_clips,
    "photos": _write_photos,
    "imagenet": _write_imagenet,
    "decoded": _write_decoded,
    "cameras": _write_cameras,
    "streets": _write_streets,
    "videos": _write_videos,
    "speech": _write_speech,
    "scans": _write_scans,
    "runs": _write_runs,
    "tiles": _write_tiles,
}


def folder_of(name: str, write: Any = None) -> Path:
    """The folder of that name, which `write` or the writer of that name fills if it is missing."""
    folder = ROOT / name
    if not folder.exists():
        ROOT.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=ROOT))
        (write or _WRITERS[name])(draft, np.random.default_rng(0))
        draft.rename(folder)
    return folder
