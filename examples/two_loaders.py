"""Read two loaders in step, on one pool of workers, so that neither waits for the other.

python two_loaders.py [FOLDER with real/ and synthetic/]
"""

import sys
import tempfile
from pathlib import Path

import sample_data
import torch
from torch import nn

import stoker


class TensorFiles(torch.utils.data.Dataset):
    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*.pt"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.load(self.paths[index], weights_only=True)


def main(root: Path) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    critic = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 1)).to(device)
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)
    options = {"batch_size": 32, "shuffle": True, "num_workers": 2, "device": device}
    loaders = [stoker.DataLoader(TensorFiles(root / x), **options) for x in ("real", "synthetic")]
    with stoker.Zip(loaders) as pairs:
        for epoch in range(2):
            for real, synthetic in pairs:
                loss = nn.functional.softplus(torch.cat([-critic(real), critic(synthetic)])).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: {len(pairs)} steps, loss {loss.item():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else sample_data.tensors(Path(scratch)))
