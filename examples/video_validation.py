"""Validate on whole clips under DDP: workers start once, and each clip is scored once.

python video_validation.py [FOLDER of LABEL/CLIP/FRAME.jpg]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import sample_data
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DistributedSampler

import stoker

RANKS = 2


class Clips(torch.utils.data.Dataset):
    def __init__(self, root: Path) -> None:
        self.clips = sorted(path for path in root.glob("*/*") if path.is_dir())

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        clip = self.clips[index]
        frames = [np.asarray(Image.open(path)) for path in sorted(clip.glob("*.jpg"))]
        return torch.from_numpy(np.stack(frames)), int(clip.parent.name)


def classify(frames: torch.Tensor) -> torch.Tensor:
    """In place of a model: each clip's strongest colour."""
    return frames.float().mean((1, 2, 3)).argmax(1)


def validate(rank: int, root: Path, store: Path) -> None:
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    clips = Clips(root)
    sampler = DistributedSampler(clips, shuffle=False)
    with stoker.DataLoader(clips, batch_size=4, sampler=sampler, num_workers=2) as loader:
        for epoch in range(2):
            right = torch.cat([classify(frames) == labels for frames, labels in loader])
            # The sampler repeats a clip to even out the ranks. `gather` drops the repeat.
            right = loader.gather(right)
            if rank == 0:
                print(f"epoch {epoch}: {int(right.sum())} of {len(right)} clips right")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(sys.argv[1]) if sys.argv[1:] else sample_data.clips(Path(scratch))
        torch.multiprocessing.spawn(validate, (root, Path(scratch, "store")), nprocs=RANKS)
