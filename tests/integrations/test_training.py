import pytest
import torch
from torch import nn

import stoker


class Pictures(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(index)), index % 3


def loss_curve(kind, **options):
    """Dropout draws from the generator that the loader shuffles with."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(256, 3)
    model, losses = nn.Sequential(*layers), []
    optimizer = torch.optim.Adam(model.parameters())
    loader = kind(Pictures(), batch_size=8, shuffle=True, **options)
    for _ in range(3):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.many_cases
def test_the_loss_curve_is_stocks(options):
    stock = loss_curve(torch.utils.data.DataLoader, **options)
    assert len(set(stock)) == 21
    assert loss_curve(stoker.DataLoader, **options) == stock
