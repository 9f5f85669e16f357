"""Writes a state of each kind of loader in mid-epoch, with the samples that followed it.

`states_9138bd9.pt.xz` came from this script with that commit's `src` on PYTHONPATH. The file stays
as it is, and so do the loaders that it names. Hugging Face streams are left out, because their
states follow that library's version.
"""

import io
import lzma
import sys
from pathlib import Path

import many_kit as kit
import torch
from loader_kinds import KINDS, set_epoch, whole_numbers

WAYS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
WITH_WORKERS = {
    "workers": ["distributed", "own state", "stream", "saving iterator", "zip, cycling"],
    "persistent": ["shuffled", "saving stream"],
}


def read(path):
    return torch.load(io.BytesIO(lzma.decompress(path.read_bytes())), weights_only=True)


def stop_in_second_epoch(kind, way):
    kit.seed_all(0)
    with KINDS[kind](**WAYS[way]) as loader:
        list(loader)
        set_epoch(loader, 1)
        batches = iter(loader)
        kit.take(batches, 0 if kind == "one batch" else 1)
        return {"state": loader.state_dict(), "rest": whole_numbers(kit.take(batches, None))}


if __name__ == "__main__":
    kinds = {"no workers": [kind for kind in KINDS if "hugging" not in kind]} | WITH_WORKERS
    stops = {(kind, way): stop_in_second_epoch(kind, way) for way in WAYS for kind in kinds[way]}
    torch.save(stops, file := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
