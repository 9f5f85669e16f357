"""Train a small network on an ImageFolder, and print a digest of its weights."""

import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import files, recipes


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    dataset = recipes.image_folder(files.ROOT / "imagenet", recipes.imagenet_transform(True))
    dataset.samples = dataset.samples[::6]
    layers = nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 16))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    loader = DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2)
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
