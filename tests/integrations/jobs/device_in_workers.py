"""Datasets that compute on a device, keep tensors there and return them, in spawned workers."""

import sys

import torch

import stoker

torch.cuda.is_available()  # The usual first line of a script, after which no fork can use CUDA.


class Multiples(torch.utils.data.Dataset):
    def __init__(self, device, kept_on, returned_on):
        self.device, self.returned_on = device, returned_on
        self.ones = torch.ones(1000, device=kept_on)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return (self.ones.to(self.device) * index).to(self.returned_on)


if __name__ == "__main__":
    device = sys.argv[1]
    for kept_on, returned_on in (("cpu", "cpu"), (device, device)):
        dataset = Multiples(device, kept_on, returned_on)
        with stoker.DataLoader(
            dataset, 4, num_workers=2, multiprocessing_context="spawn"
        ) as loader:
            for _ in range(2):
                batches = [batch.clone() for batch in loader]
                assert {batch.device.type for batch in batches} == {returned_on}
                assert (torch.cat(batches).cpu() == torch.arange(32)[:, None]).all()
            assert loader.stats().restarts == 0
