"""Loads frames with a dataset that imports torchcodec itself, and keeps its decoder."""

import sys

import torch

import stoker


class Frames(torch.utils.data.Dataset):
    decoder = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        is_inherited = "torchcodec" in sys.modules
        from torchcodec.decoders import VideoDecoder

        self.decoder = self.decoder or VideoDecoder(sys.argv[1])
        return self.decoder[index], is_inherited


options = {"batch_size": 4, "num_workers": 1, "multiprocessing_context": "fork"}
expected = list(torch.utils.data.DataLoader(Frames(), **options))
loader = stoker.DataLoader(Frames(), cache="auto", **options)
for epoch in range(2):
    batches = list(loader)
    assert all(torch.equal(a[0], b[0]) for a, b in zip(batches, expected, strict=True))
    assert batches[0][1][0] == bool(epoch)
    assert loader.stats().cache.pixel_hits >= 8 * (epoch + 1)
