"""Writes small stand-ins for the examples' data, so that each one runs as it is."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image


def _picture(rng: np.random.Generator, label: int, path: Path) -> None:
    pixels = rng.integers(0, 64, (64, 48, 3), dtype=np.uint8)
    pixels[..., label] += 128
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def documents(root: Path) -> Path:
    """21 folders of pages, each with a metadata.jsonl."""
    rng = np.random.default_rng(0)
    for source in range(21):
        rows = [{"file_name": f"{n}.jpg", "label": n % 3} for n in range(6 + source)]
        for row in rows:
            _picture(rng, row["label"], root / f"set{source:02}" / row["file_name"])
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (root / f"set{source:02}" / "metadata.jsonl").write_text(lines, encoding="utf-8")
    return root


def tensors(root: Path) -> Path:
    """Two folders with an image in each .pt file."""
    for name, brightness in (("real", 1.0), ("synthetic", -1.0)):
        (root / name).mkdir()
        for n in range(128):
            torch.save(torch.randn(3, 32, 32) + brightness, root / name / f"{n}.pt")
    return root


def questions(root: Path) -> Path:
    """questions.tsv, and two .npy files for each of its lines."""
    rng = np.random.default_rng(0)
    for kind in ("audio", "image"):
        (root / kind).mkdir()
        for n in range(512):
            np.save(root / kind / f"{n}.npy", rng.random((1, 64), np.float32) + np.eye(64)[n % 4])
    lines = "".join(f"{n}\tOù est l'objet n° {n} ?\t{n}\t{n % 4}\n" for n in range(512))
    (root / "questions.tsv").write_text(lines, encoding="utf-8")
    return root


def clips(root: Path) -> Path:
    """LABEL/CLIP/FRAME.jpg, for 37 clips."""
    rng = np.random.default_rng(0)
    for clip in range(37):
        for frame in range(8):
            _picture(rng, clip % 3, root / str(clip % 3) / f"clip{clip}" / f"{frame}.jpg")
    return root


def texts(root: Path) -> Path:
    """Four shards each of made-up prose and code: 2,400 blocks of 32 bytes, and 800."""
    rng = np.random.default_rng(0)
    lines = {"prose": "the {} is near the {}.\n", "code": "{} = {}()\n"}
    for (name, line), blocks in zip(lines.items(), (600, 200), strict=True):
        (root / name).mkdir()
        for shard in range(4):
            pairs = rng.choice(["river", "house", "garden", "tree"], (4 * blocks, 2))
            text = "".join(line.format(*pair) for pair in pairs)
            (root / name / f"{shard}.txt").write_bytes(text.encode()[: 32 * blocks + 1])
    return root
