"""Promise 3: a batch stays intact however it is kept."""

import copy
import gc
import io
import multiprocessing
import os
import pickle
import resource

import numpy as np
import pytest
import torch
from loader_kit import (
    MB,
    PATIENCE,
    Calls,
    Numbers,
    both_platforms,
    everywhere,
    flat,
    identity,
    in_child,
    proportional_bytes,
    rows,
    under,
)

from stoker._system.memory import release_free_heap

WIDTH = 32_768  # A batch of four is 1 MB: too large to be copied out of its slot.
WAYS = {
    "tensor": identity,
    "slice": lambda batch: batch[:, 100:200],
    "detach": lambda batch: batch.detach(),
    "data": lambda batch: batch.data,
    "numpy": lambda batch: batch.numpy()[:, 5:],
    "memoryview": lambda batch: memoryview(batch.numpy()),
    "dlpack": lambda batch: torch.from_dlpack(batch),
    "numpy dlpack": lambda batch: np.from_dlpack(batch),
    "storage": lambda b: torch.empty(0, dtype=b.dtype).set_(b.untyped_storage()).view(b.shape),
}


@everywhere
@pytest.mark.parametrize("collate", [None, torch.stack], ids=["default", "custom"])
@pytest.mark.many_cases
def test_kept_batches_outlive_epochs_and_the_loader(load, collate):
    loader = load(Numbers(144, WIDTH), shuffle=True, collate_fn=collate)
    ways, kept = list(WAYS.items()), []
    for _ in range(2):
        for number, batch in enumerate(loader):
            if number % 2:  # The other slots are reused meanwhile.
                name, keep = ways[number // 2 % len(ways)]
                kept.append((name, batch[:, 0].tolist(), keep(batch)))
    loader.close()
    del loader, batch
    assert rows(load(Numbers(64, WIDTH))) == list(range(64))
    assert [name for name, indices, held in kept if rows([held]) != indices] == []


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_only_autograd_holds(load, workers):
    weight = torch.ones(WIDTH, requires_grad=True)
    dataset = Calls(lambda index: torch.full((WIDTH,), float(index)), 64)
    sum((batch @ weight).sum() for batch in load(dataset, num_workers=workers)).backward()
    assert weight.grad.unique().tolist() == [sum(range(64))]


@both_platforms
def test_keeping_everything_never_waits_for_a_release(load, reports):
    assert rows(list(load(Numbers(160, WIDTH), memory=8 * MB))) == list(range(160))


@both_platforms
def test_split_batches_can_be_kept(load):
    assert rows(list(load(Numbers(32, 5 * MB // 8)))) == list(range(32))


@under("fork", "portable")
def test_keeping_one_field_does_not_keep_the_others(load):
    dataset = Calls(lambda i: (torch.zeros(MB // 4), torch.full((WIDTH,), i), i), 256)

    def held():
        release_free_heap()  # Freed copies lie between the kept ones.
        return sum(proportional_bytes(f, [os.getpid()]) for f in ("Pss_Anon", "Pss_Shmem"))

    gc.collect()
    before, kept = held(), []
    for images, masks, labels in load(dataset):
        images.numpy()[:, ::1024].sum()
        kept.append((masks, labels))
    assert rows(masks for masks, _ in kept) == flat(labels for _, labels in kept) == [*range(256)]
    assert held() - before < 64 * MB + 128 * MB  # The masks, and half of the images.


@both_platforms
@pytest.mark.parametrize("width", [4, WIDTH])
@pytest.mark.many_cases
def test_a_batch_is_an_ordinary_writable_tensor(load, width):
    with torch.inference_mode():
        loader = load(Calls(lambda index: (torch.ones(width), torch.ones(width).long()), 16))
        assert len(list(loader)) == 4
    for floats, integers in loader:
        assert not floats.is_shared() and not floats.is_inference() and floats._base is None
        assert floats.is_contiguous() and floats.data_ptr() % 16 == integers.data_ptr() % 16 == 0
        floats.detach_().mul_(3).requires_grad_().sum().backward()
        assert floats.unique().tolist() == [3] and integers.unique().tolist() == [1]
        assert integers.resize_(2).tolist() == [1, 1]


@both_platforms
def test_saving_a_field_saves_only_that_field(load):
    batch = next(iter(load(Calls(lambda i: (torch.zeros(MB), torch.ones(WIDTH).long(), i)))))
    for field in batch[1:]:
        torch.save(field, file := io.BytesIO())
        sizes = file.tell(), len(pickle.dumps(field)), copy.deepcopy(field).untyped_storage().size()
        assert max(sizes) < field.nbytes + 4096
    torch.save(batch, file := io.BytesIO())
    file.seek(0)
    assert all(map(torch.equal, torch.load(file, weights_only=True), batch))


@both_platforms
def test_a_batch_moved_to_shared_memory(load):
    batches = iter(load(Numbers(128, WIDTH)))
    batch = next(batches)
    batch.share_memory_()
    assert rows(batches) == list(range(4, 128))
    assert rows([batch]) == [0, 1, 2, 3]


@both_platforms
def test_a_child_forked_while_a_batch_is_alive_keeps_seeing_it(load):
    fork = multiprocessing.get_context("fork")
    loader, (ours, theirs) = load(Numbers(128, WIDTH)), fork.Pipe()
    batches = iter(loader)
    held = [next(batches)]
    child = fork.Process(target=lambda: theirs.send(theirs.recv() or held[0].numpy()), daemon=True)
    child.start()
    held.clear()
    assert rows(batches) == list(range(4, 128))
    assert rows(loader) == list(range(128))
    loader.close()
    ours.send(None)
    assert ours.poll(PATIENCE) and rows([ours.recv()]) == [0, 1, 2, 3]
    child.join()


@everywhere
@pytest.mark.many_cases
def test_kept_batches_can_feed_a_second_loader(load, reports):
    first = load(Numbers(32, WIDTH))
    cache = list(first)
    second = load(cache, batch_size=None, persistent_workers=True, repair=False)
    assert rows(second) == list(range(32))
    cache[:] = [None] * len(cache)
    assert rows(load(Numbers(64, WIDTH), sampler=range(32, 64))) == list(range(32, 64))
    assert rows(first) == rows(second) == list(range(32))


@both_platforms
def test_hundreds_of_kept_batches_need_few_descriptors(load):
    def check():
        limit = max(map(int, os.listdir("/proc/self/fd"))) + 64
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        assert rows(list(load(Numbers(2000, 8192)))) == list(range(2000))
        wide = Calls(lambda index: [torch.full((4,), index) for _ in range(40)], 128)
        batches = list(load(wide, batch_size=32, collate_fn=identity))
        assert rows(torch.cat(s)[None] for batch in batches for s in batch) == list(range(128))

    in_child(check)


@both_platforms
@pytest.mark.parametrize("collate", [None, np.stack], ids=["tensor", "array"])
@pytest.mark.many_cases
def test_a_finalizer_in_a_cycle_can_read_its_batch(load, collate):
    """The collector clears weak references before it runs finalizers."""
    seen = []

    class Logger:
        def __del__(self):
            seen.extend(rows([self.batch]))

    def check():
        logger = Logger()
        with load(Numbers(8, WIDTH), collate_fn=collate) as loader:
            logger.me, logger.batch = logger, next(iter(loader))
        del logger, loader
        gc.collect()
        assert seen == [0, 1, 2, 3]

    in_child(check)
