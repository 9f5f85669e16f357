"""`gather` of a device's tensors, bare and inside objects, on NCCL or else on gloo."""

import dataclasses
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import stoker

SAMPLES = 37  # Two ranks repeat one.


@dataclasses.dataclass
class Detection:
    score: torch.Tensor


def run(rank, device, ranks, store):
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)
    sampler = DistributedSampler(range(SAMPLES), shuffle=False)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "device": device}
    with stoker.DataLoader(range(SAMPLES), 4, sampler=sampler, **options) as loader:
        scores = torch.cat(list(loader))
        gathered = loader.gather({"bare": scores, "inside": [Detection(one) for one in scores]})
    assert gathered["bare"].device == scores.device
    assert gathered["bare"].tolist() == list(range(SAMPLES))
    assert [one.score.item() for one in gathered["inside"]] == list(range(SAMPLES))
    assert all(one.score.is_cpu for one in gathered["inside"])
    dist.destroy_process_group()


if __name__ == "__main__":
    device, ranks, store = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    torch.multiprocessing.spawn(run, (device, ranks, store), ranks)
