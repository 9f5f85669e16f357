"""Train on 21 document datasets in Lightning: one loader, one batch a step, flat memory.

python documents_in_lightning.py [FOLDER]
"""

import json
import sys
import tempfile
from pathlib import Path

import lightning
import numpy as np
import sample_data
import torch
from PIL import Image
from torch import nn

import stoker


class Documents(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with open(folder / "metadata.jsonl", encoding="utf-8-sig") as lines:
            # Each read gives a fresh row, so nothing that is stored on one can pile up.
            self.rows = stoker.Records(json.loads(line) for line in lines if line.strip())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self.rows[index]
        page = Image.open(self.folder / row["file_name"]).convert("RGB").resize((48, 64))
        return torch.from_numpy(np.array(page)).permute(2, 0, 1), row["label"]


class Library(lightning.LightningDataModule):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def train_dataloader(self) -> stoker.DataLoader:
        folders = sorted(path.parent for path in self.root.glob("*/metadata.jsonl"))
        # A list of 21 loaders would make each step 21 batches. The temperature lifts small sets.
        mix = stoker.Mix({folder.name: Documents(folder) for folder in folders}, temperature=2)
        return stoker.DataLoader(mix, batch_size=8, shuffle=True, num_workers=2, memory="2GB")


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
        )

    def training_step(self, batch: list[torch.Tensor], number: int) -> torch.Tensor:
        pages, labels = batch
        loss = nn.functional.cross_entropy(self.layers(pages / 255), labels)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.02)


def main(root: Path) -> None:
    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Classifier(), Library(root))
    stats = trainer.train_dataloader.stats()
    loss = trainer.callback_metrics["loss"]
    print(f"{stats.samples} pages from {len(stats.sources)} datasets, loss {loss:.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else sample_data.documents(Path(scratch)))
