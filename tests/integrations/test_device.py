"""`pin_memory` and `device=`, on a stand-in for an accelerator whose copies end late."""

import collections.abc
import ctypes
import dataclasses
import os
import subprocess
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from integration_kit import ROOT
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

import stoker
from stoker._transport import device as staging
from stoker._transport.to_device import place, tensors_of

Pair = collections.namedtuple("Pair", "left right")


class Images(torch.utils.data.Dataset):
    def __init__(self, count=96):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"image": torch.full((20_000,), float(index)), "index": index, "name": str(index)}


def assert_right(batches, count=96):
    assert torch.cat([batch["index"] for batch in batches]).tolist() == list(range(count))
    for batch in batches:
        assert (batch["image"] == batch["index"][:, None]).all()


class LateTransfer:
    """Reads from bare addresses, as a DMA engine does, and only once it is waited for."""

    def __init__(self, link, tensors):
        self.link, self.ended = link, False
        self.copies = [torch.full_like(tensor, -1) for tensor in tensors]
        self.sources = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]

    def has_ended(self):
        return self.ended

    def wait(self):
        if not self.ended:
            for copy, (address, count) in zip(self.copies, self.sources, strict=True):
                ctypes.memmove(copy.data_ptr(), address, count)
            self.ended = True

    def receive(self):
        return self.copies


class LateLink:
    can_register = True

    def __init__(self):
        self.registered, self.registrations, self.transfers = {}, 0, []
        self.pinned_in, self.faults, self.failing = [], [], set()
        self.most_running = 0

    def holds(self, address):
        return any(0 <= address - start < size for start, size in self.registered.items())

    def _try(self, step):
        if step in self.failing:
            raise RuntimeError(f"no memory to {step}")

    def thread_initializer(self):
        return lambda: None

    def pin(self, batch):
        self._try("pin")
        self.pinned_in.append(threading.current_thread().name)
        if any(self.holds(tensor.data_ptr()) for tensor in tensors_of(batch)):
            self.faults.append("torch would hand out a pinned slot")
        return place(batch, torch.device("cpu"), torch.clone)

    def register(self, address, size):
        self._try("register")
        assert address not in self.registered
        self.registered[address] = size
        self.registrations += 1

    def unregister(self, address):
        size = self.registered.pop(address)
        for transfer in self.transfers:
            if not transfer.ended and any(0 <= at - address < size for at, _ in transfer.sources):
                self.faults.append("unpinned during a copy")
                transfer.wait()  # The memory is about to go.

    def send(self, tensors):
        self._try("send")
        self.transfers.append(LateTransfer(self, tensors))
        self.most_running = max(self.most_running, sum(not t.ended for t in self.transfers))
        return self.transfers[-1]


@pytest.fixture
def link(monkeypatch):
    """`device="meta"` then goes through this link, whose copies stay readable."""
    link = LateLink()
    monkeypatch.setattr(staging, "copier_for", lambda device: link)
    monkeypatch.setattr(staging, "accelerator_type", lambda: "cuda")
    monkeypatch.setattr(staging.Stager, "_move", lambda self, tensor: tensor)
    yield link
    assert not link.faults
    assert not link.registered


@pytest.fixture
def direct(link, monkeypatch):
    monkeypatch.setenv("STOKER_DEVICE_COPY", "direct")
    return link


def load(dataset=None, **options):
    return stoker.DataLoader(dataset or Images(), **{"batch_size": 4, "num_workers": 2} | options)


def test_a_slot_is_pinned_once_and_reused_only_after_its_copy(direct):
    with load(Images(400), device="meta", persistent_workers=True) as loader:
        epochs = [list(loader) for _ in range(2)]
        assert not direct.transfers[-1].ended
    for batches in epochs:
        assert_right(batches, 400)
    assert len(direct.transfers) == 200
    assert direct.registrations <= 50
    assert 1 < direct.most_running <= 3


def test_the_stand_in_does_catch_a_slot_that_is_reused_early(direct, monkeypatch):
    start = staging.DirectStager.start

    def careless(self, batch, slot):
        staged = start(self, batch, slot)
        self._copying[-1] = staged._replace(batch=None, sources=[])
        return staged

    monkeypatch.setattr(staging.DirectStager, "start", careless)
    monkeypatch.setattr(staging, "_MOST_TRANSFERS", 100)
    with pytest.raises(AssertionError):
        assert_right(list(load(device="meta")))
    direct.faults.clear()


class Shares(collections.abc.MutableMapping):
    """A shallow copy of it writes to the original's dict."""

    def __init__(self, fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class OwnCopy(dict):
    def __copy__(self):
        return self


@pytest.mark.parametrize("kind", [Shares, OwnCopy, collections.UserDict])
def test_a_slot_outlives_its_copy_whatever_the_container_does(direct, kind):
    def collate(samples):
        return [kind(default_collate(samples))]

    loader = load(Images(200), device="meta", collate_fn=collate, multiprocessing_context="fork")
    assert_right([batch for (batch,) in loader], 200)
    assert len(direct.transfers) == 50


@pytest.mark.filterwarnings("ignore:.*(Sparse|nested tensors)")
@pytest.mark.parametrize(
    "make",
    [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.nested.as_nested_tensor],
)
def test_a_batch_with_a_tensor_that_no_stream_can_record_goes_torchs_way(direct, make):
    def collate(samples):
        return default_collate(samples) | {"odd": make(torch.eye(2))}

    direct.pin = lambda batch: place(batch, torch.device("cpu"), torch.clone)
    batches = list(load(device="meta", collate_fn=collate, multiprocessing_context="fork"))
    assert_right(batches)
    assert batches[-1]["odd"].layout == make(torch.eye(2)).layout
    assert not direct.transfers


def test_leaving_midway_waits_for_the_copies(direct):
    batches = iter(load(device="meta"))
    taken = [next(batches) for _ in range(5)]
    del batches
    assert all(transfer.ended for transfer in direct.transfers)
    assert_right(taken, 20)


def with_array(samples):
    return default_collate(samples) | {"array": np.ones(100_000)}


def test_a_slot_that_the_loop_would_see_is_not_pinned(direct):
    batches = list(load(device="meta", collate_fn=with_array))
    assert_right(batches)
    assert direct.registrations == 0


def test_a_zip_never_hands_out_a_pinned_slot(direct):
    steps = []
    with stoker.Zip([load(device="meta"), load(device="meta"), load()]) as zipped:
        for first, second, on_host in zipped:
            assert not direct.holds(on_host["image"].data_ptr())
            steps.append((first, second))
    for batches in zip(*steps, strict=True):
        assert_right(batches)


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ({"register"}, ["torch pins a copy"]),
        ({"register", "pin"}, ["torch pins a copy", "stay unpinned"]),
        ({"send"}, []),
    ],
)
def test_a_failure_falls_back_and_says_so_once(direct, failing, said):
    direct.failing = failing
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = [{**batch, "image": batch["image"].clone()} for batch in load(device="meta")]
    assert_right(batches)
    texts = [str(one.message) for one in caught if one.category is stoker.StokerWarning]
    assert len(texts) == len(said)
    assert all(part in text and "no memory" in text for part, text in zip(said, texts, strict=True))


@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "meta"}])
@pytest.mark.parametrize(("workers", "thread"), [(0, "MainThread"), (2, "stoker-pin_0")])
def test_by_default_torch_pins_each_batch(link, options, workers, thread):
    assert_right(list(load(num_workers=workers, **options)))
    assert link.pinned_in == [thread] * 24
    assert link.registrations == 0


def test_pin_memory_never_pins_a_slot(direct):
    assert_right(list(load(pin_memory=True)))
    assert direct.registrations == 0


@dataclasses.dataclass(frozen=True)
class Frozen:
    values: torch.Tensor
    note: str = "kept"


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device):
        return Graph(self.nodes.to(device))


def nest(samples):
    ones = torch.ones(3)
    pair = Pair(ones, (ones, "text"))
    return collections.OrderedDict(pair=pair, frozen=Frozen(ones), graphs=[Graph(ones)], none=None)


@pytest.mark.parametrize(("workers", "disabled"), [(0, "0"), (2, "0"), (2, "1")])
def test_nested_batches_arrive_on_the_device(workers, disabled, monkeypatch):
    monkeypatch.setenv("STOKER_DISABLE", disabled)
    batches = iter(load(Images(8), num_workers=workers, collate_fn=nest, device="meta"))
    assert len(batches) == 2
    for batch in batches:
        assert (type(batch), type(batch["pair"])) == (collections.OrderedDict, Pair)
        assert batch["pair"].left.is_meta
        assert batch["pair"].right[0].is_meta
        assert batch["frozen"].values.is_meta
        assert batch["graphs"][0].nodes.is_meta
        assert (batch["pair"].right[1], batch["frozen"].note, batch["none"]) == (
            "text",
            "kept",
            None,
        )


def test_odd_containers_keep_their_rules():
    meta = torch.device("meta")
    batch = [pack_sequence([torch.ones(2)]), types.MappingProxyType({"a": torch.ones(1)})]
    packed, proxy = place(batch, meta, lambda tensor: tensor.to(meta))
    assert packed.data.is_meta
    assert packed.batch_sizes.is_cpu
    assert proxy["a"].is_meta


def test_the_cpu_is_a_device():
    assert_right(list(load(device="cpu")))


def test_a_missing_device_is_named():
    with pytest.raises(stoker.StokerError, match='device="cuda:99" is not available'):
        iter(load(device="cuda:99"))


def test_an_unknown_way_to_copy_is_named(link, monkeypatch):
    monkeypatch.setenv("STOKER_DEVICE_COPY", "fast")
    with pytest.raises(stoker.StokerError, match="STOKER_DEVICE_COPY"):
        iter(load(device="meta"))


def test_the_gpu_check_fails_without_a_gpu():
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    done = subprocess.run([ROOT / "scripts/gpu-check"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "No GPU" in done.stderr
