"""Train on two small files per sample: threads hide the drive's latency, a cache ends it.

python question_answering.py [FOLDER]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sample_data
import torch
from torch import nn

import stoker


class Questions(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lines = (folder / "questions.tsv").read_text(encoding="utf-8-sig").splitlines()

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        key, _, picture, answer = self.lines[index].split("\t")
        audio = np.load(self.folder / "audio" / f"{key}.npy")
        image = np.load(self.folder / "image" / f"{picture}.npy")
        return torch.from_numpy(np.concatenate([audio, image], None)).float(), int(answer)


def main(root: Path, cache: Path) -> None:
    torch.manual_seed(0)
    questions = Questions(root)
    answers = 1 + max(int(line.rpartition("\t")[2]) for line in questions.lines)
    model = nn.Linear(len(questions[0][0]), answers)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    # A cache that has a lasting path also serves later runs.
    dataset = stoker.cached(questions, cache)
    loader = stoker.DataLoader(dataset, batch_size=32, shuffle=True, num_workers=2, threads=16)
    for epoch in range(3):
        start, right = time.perf_counter(), 0
        for features, answer in loader:
            scores = model(features)
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, answer).backward()
            optimizer.step()
            right += int((scores.argmax(1) == answer).sum())
        seconds = time.perf_counter() - start
        print(f"epoch {epoch}: {right} of {len(dataset)} right, in {seconds:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
        root = Path(sys.argv[1]) if sys.argv[1:] else sample_data.questions(Path(scratch))
        main(root, Path(cache))
