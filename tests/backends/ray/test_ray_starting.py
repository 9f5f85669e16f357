"""Under Ray Train, under torchrun, and in a script that starts no Ray itself.

This file runs last, since its last test needs the shared cluster gone.
"""

import json
import socket
import textwrap

import pytest
import torch.distributed as dist
from loader_kit import all_end, python
from ray_kit import ray_home
from torch.utils.data import DistributedSampler

import stoker

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.xdist_group("ray")


def script(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return folder / "train.py"


@pytest.mark.slow
def test_inside_ray_train_workers(idle_cluster, tmp_path):
    train = pytest.importorskip("ray.train.torch")

    def loop():
        dataset = range(24)
        sampler = DistributedSampler(dataset, shuffle=False)
        loader = stoker.DataLoader(dataset, 4, sampler=sampler, num_workers=1, backend="ray")
        seen = [index for batch in loader for index in batch.tolist()]
        (tmp_path / str(dist.get_rank())).write_text(json.dumps([seen, loader.gather(seen)]))

    train.TorchTrainer(
        loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path / "runs")),
    ).fit()
    for rank in range(2):
        seen, gathered = json.loads((tmp_path / str(rank)).read_text())
        assert seen == list(range(rank, 24, 2)) and gathered == list(range(24))


@pytest.mark.slow
def test_under_torchrun_a_stream_sees_its_rank(idle_cluster, tmp_path, monkeypatch):
    path = script(
        tmp_path,
        """
        import json, os, pathlib
        import torch, torch.distributed as dist
        import stoker
        from stoker._datasets.packs.object_store import ObjectStore

        class Sharded(torch.utils.data.IterableDataset):
            store = None

            def __iter__(self):
                assert "SHELL_SECRET" not in os.environ
                assert ("AWS_SESSION_TOKEN" in os.environ) == (self.store is not None)
                assert os.environ["RANK"] == str(dist.get_rank())
                return iter(range(dist.get_rank(), 24, dist.get_world_size()))

        dist.init_process_group("gloo")
        loader = stoker.DataLoader(Sharded(), 4, num_workers=1, backend="ray")
        epochs = [torch.cat(list(loader)).tolist()]
        loader.dataset.store = ObjectStore("s3://never/opened")
        epochs.append(torch.cat(list(loader)).tolist())
        pathlib.Path(str(dist.get_rank())).write_text(json.dumps(epochs))
        dist.destroy_process_group()
        """,
    )
    monkeypatch.setenv("RAY_ADDRESS", idle_cluster.address)
    monkeypatch.setenv("SHELL_SECRET", "for the trainer alone")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "for those who read a pack")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    python("-m", "torch.distributed.run", *options, path, cwd=tmp_path)
    for rank in range(2):
        assert json.loads((tmp_path / str(rank)).read_text()) == [list(range(rank, 24, 2))] * 2


@pytest.mark.slow
def test_with_no_ray_running_a_private_one_is_started(no_cluster, tmp_path, monkeypatch):
    path = script(
        tmp_path,
        """
        import contextlib, json, random, signal
        import psutil, pytest, torch
        import stoker

        class Squares(torch.utils.data.Dataset):
            def __len__(self):
                return 400

            def __getitem__(self, index):
                return index * index

        signal.signal(signal.SIGTERM, handler := lambda *_: None)
        state = random.getstate()
        loader = stoker.DataLoader(Squares(), 4, num_workers=1, backend="ray")
        assert torch.cat(list(loader)).tolist() == [index * index for index in range(400)]
        assert random.getstate() == state and signal.getsignal(signal.SIGTERM) is handler

        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):  # Some of Ray's end by themselves.
                assert "dashboard.py" not in " ".join(process.cmdline())
                for connection in process.net_connections():
                    assert connection.laddr.ip.endswith("127.0.0.1"), (process, connection)

        with pytest.raises(stoker.StokerError, match="started on this machine alone"):
            iter(stoker.DataLoader(Squares(), num_workers=10_000, backend="ray"))

        import ray

        batches = iter(loader)
        next(batches)
        ray.shutdown()
        with pytest.raises(stoker.StokerError, match="Ray was shut down"):
            list(batches)
        loader.close()
        assert not ray.is_initialized()
        print(json.dumps([process.pid for process in family]))
        """,
    )
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with ray_home() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert all_end(json.loads(python(path).stdout.splitlines()[-1]))
