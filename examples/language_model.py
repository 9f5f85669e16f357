"""Train a small language model on two mixed streams over two ranks, stop, and resume on one.

python language_model.py [FOLDER with prose/ and code/, each holding text files]
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import sample_data
import torch
import torch.distributed as dist
from torch import nn

import stoker

CONTEXT, STOP_AT = 32, 40
torch.set_num_threads(1)  # The model is too small for more.


def read(shard: Path) -> Iterator[torch.Tensor]:
    """Blocks of bytes, each with one more for its last target."""
    data = shard.read_bytes()
    for start in range(0, len(data) - CONTEXT, CONTEXT):
        yield torch.tensor(list(data[start : start + CONTEXT + 1]))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.recur = nn.GRU(32, 64, batch_first=True)
        self.predict = nn.Linear(64, 256)

    def forward(self, blocks: torch.Tensor) -> torch.Tensor:
        scores = self.predict(self.recur(self.embed(blocks[:, :-1]))[0])
        return nn.functional.cross_entropy(scores.transpose(1, 2), blocks[:, 1:])


def make_parts(root: Path) -> dict:
    streams = {
        name: stoker.Stream(sorted((root / name).iterdir()), read, shuffle_buffer=64)
        for name in ("prose", "code")
    }
    mix = stoker.Mix(streams, weights={"prose": 3, "code": 1})
    loader = stoker.DataLoader(mix, batch_size=16, num_workers=1, even_ranks="stop")
    model = Model()
    return {"loader": loader, "model": model, "adam": torch.optim.Adam(model.parameters(), 0.01)}


def steps(model: nn.Module, parts: dict) -> Iterator[float]:
    for blocks in parts["loader"]:
        parts["adam"].zero_grad()
        (loss := model(blocks)).backward()
        parts["adam"].step()
        yield loss.item()


def begin_on_two_ranks(rank: int, root: Path, scratch: Path) -> None:
    dist.init_process_group("gloo", (scratch / "store").as_uri(), rank=rank, world_size=2)
    parts = make_parts(root)
    for step, loss in enumerate(
        steps(nn.parallel.DistributedDataParallel(parts["model"]), parts), 1
    ):
        if step == STOP_AT:
            states = {name: part.state_dict() for name, part in parts.items()}
            if rank == 0:
                torch.save(states, scratch / "checkpoint.pt")
                print(f"two ranks: {2 * parts['loader'].stats().samples} blocks, loss {loss:.2f}")
            dist.barrier()
            break
    dist.destroy_process_group()


def finish_on_one(root: Path, scratch: Path) -> None:
    parts = make_parts(root)
    for name, state in torch.load(scratch / "checkpoint.pt", weights_only=True).items():
        parts[name].load_state_dict(state)
    *_, loss = steps(parts["model"], parts)
    print(f"one rank: the other {parts['loader'].stats().samples} blocks, loss {loss:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        root = Path(sys.argv[1]) if sys.argv[1:] else sample_data.texts(Path(name))
        torch.multiprocessing.spawn(begin_on_two_ranks, (root, Path(name)), nprocs=2)
        finish_on_one(root, Path(name))
