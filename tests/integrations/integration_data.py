"""Small datasets whose samples say where they came from."""

import threading

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Numbers(Dataset):
    def __init__(self, count, start=0, bad=()):
        self.count, self.start, self.bad = count, start, bad

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise ValueError(f"sample {index} is damaged")
        return self.start + index


class Noisy(Numbers):
    def __getitem__(self, index):
        return 1000 * torch.randint(1, 1000, ()).item() + super().__getitem__(index)


class Threaded(Numbers):
    """Negative where a sample was loaded in its process's main thread."""

    def __getitem__(self, index):
        in_main = threading.current_thread() is threading.main_thread()
        return -1 if in_main else super().__getitem__(index)


class Counting(IterableDataset):
    """Each worker of each of `ranks` takes its own share."""

    def __init__(self, count, rank=0, ranks=1):
        self.count, self.rank, self.ranks = count, rank, ranks

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        return iter(range(self.count)[self.rank :: self.ranks][worker::workers])


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return batch.tolist() if hasattr(batch, "tolist") else [plain(value) for value in batch]


def flat(batches):
    return [value for batch in batches for value in batch]
