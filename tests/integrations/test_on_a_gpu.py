"""What only a CUDA device can show. `scripts/gpu-check` runs it, or rehearses it on the CPU."""

import os

import pytest
import torch
from integration_kit import HERE, python

import stoker
from stoker._transport.device_copier import DeviceCopier

DEVICE = os.environ.get("STOKER_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
SAMPLES, BATCH_SIZE = 256, 4

pytestmark = [
    pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="needs a CUDA device"),
    # A fallback to blocking copies would pass every test here.
    pytest.mark.filterwarnings("error::stoker.StokerWarning"),
]


class Planes(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.full((50_000,), float(index))


def load(**options):
    return stoker.DataLoader(Planes(), BATCH_SIZE, **{"num_workers": 2} | options)


def hold_up_the_stream():
    """For about 10 ms, in which workers can fill a slot many times over."""
    if ON_GPU:
        torch.cuda._sleep(20_000_000)


def copy_late(batch):
    hold_up_the_stream()
    return batch.to(DEVICE, non_blocking=True, copy=True)


def wrong_samples(batches):
    planes = torch.cat(batches).cpu()
    assert len(planes) == SAMPLES
    return int((planes != torch.arange(SAMPLES)[:, None]).any(1).sum())


@pytest.mark.skipif(not ON_GPU, reason="a copy on the CPU is never late")
def test_these_tests_do_catch_memory_that_is_reused_during_a_copy():
    reused = torch.empty(BATCH_SIZE, 50_000).pin_memory()
    assert wrong_samples([copy_late(reused.copy_(batch)) for batch in load()]) > 0


@pytest.mark.parametrize("pin_memory", sorted({False, ON_GPU}))
@pytest.mark.parametrize("workers", [0, 2])
def test_the_loops_own_late_copies_are_safe(workers, pin_memory):
    with load(num_workers=workers, pin_memory=pin_memory) as loader:
        for _ in range(2):  # In the first, new allocations may wait for the device.
            batches = []
            for batch in loader:
                assert batch.is_pinned() == pin_memory
                batches.append(copy_late(batch))
            assert wrong_samples(batches) == 0


@pytest.fixture
def direct_copies(monkeypatch):
    """Counts the copies on the side stream, and makes each of them late."""
    send, sent = DeviceCopier.send, []

    def send_late(link, tensors):
        if link._stream is not None:
            with torch.cuda.stream(link._stream):
                hold_up_the_stream()
        sent.append(len(tensors))
        return send(link, tensors)

    monkeypatch.setattr(DeviceCopier, "send", send_late)
    return sent


@pytest.mark.parametrize("way", ["torch", "direct"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("busy", [False, True])
def test_batches_arrive_on_the_device_intact(way, persistent, busy, direct_copies, monkeypatch):
    """A busy loop reads a batch after it has let go of it, and an idle one before it is there."""
    monkeypatch.setenv("STOKER_DEVICE_COPY", way)
    with load(device=DEVICE, persistent_workers=persistent) as loader:
        for _ in range(2):
            batches = []
            for batch in loader:
                assert batch.device.type == DEVICE
                for _ in range(2 * busy):
                    hold_up_the_stream()
                batches.append(batch.clone())
            assert wrong_samples(batches) == 0
    assert bool(direct_copies) == (ON_GPU and way == "direct")


def test_own_copies_are_safe_beside_a_loader_that_pins_the_slots(direct_copies, monkeypatch):
    monkeypatch.setenv("STOKER_DEVICE_COPY", "direct")
    with stoker.Zip([load(device=DEVICE), load()]) as zipped:
        steps = [(moved.clone(), copy_late(on_host)) for moved, on_host in zipped]
    assert [wrong_samples(batches) for batches in zip(*steps, strict=True)] == [0, 0]


def with_sparse(samples):
    return torch.stack(samples), torch.eye(3).to_sparse()


def test_a_sparse_tensor_arrives_beside_direct_copies(monkeypatch):
    monkeypatch.setenv("STOKER_DEVICE_COPY", "direct")
    planes, sparse = zip(*load(device=DEVICE, collate_fn=with_sparse), strict=True)
    assert wrong_samples(planes) == 0
    assert torch.equal(sparse[-1].to_dense(), torch.eye(3, device=DEVICE))


def test_spawned_workers_use_the_device():
    done = python(HERE / "jobs" / "device_in_workers.py", DEVICE)
    assert done.returncode == 0, done.stderr


# NCCL wants a device for each rank.
@pytest.mark.parametrize("ranks", [1, 2])
def test_gather_on_the_devices_own_backend(ranks, tmp_path):
    if ON_GPU and torch.cuda.device_count() < ranks:
        pytest.skip("with one GPU, NCCL runs with only one rank")
    arguments = DEVICE, ranks, tmp_path / "store"
    done = python(HERE / "jobs" / "device_gather.py", *arguments, env={"NCCL_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
