"""`stoker.install()`, called after torch's loader was imported, subclassed and used."""

import contextlib
import copy
import inspect
import io
import os
import pickle

import torch
from integration_data import Numbers, flat, plain
from integration_kit import run_checks, runs_on_stoker, same
from torch.utils.data import DataLoader
from torch.utils.data import dataloader as torch_module

import stoker


class Early(DataLoader[int]):
    def __init__(self, dataset, scale):
        super().__init__(dataset, batch_size=2, num_workers=2)
        self.scale = scale

    def __iter__(self):
        self.inner = super().__iter__()
        return (batch * self.scale for batch in self.inner)


def shuffled():
    torch.manual_seed(0)
    loader = DataLoader(Numbers(20), 3, True, num_workers=2)
    return plain(list(loader)), plain(list(loader)), torch.rand(1).item()


STOCK_ORDER, STOCK_SIGNATURE = shuffled(), list(inspect.signature(DataLoader).parameters)
OLD = [DataLoader(Numbers(4), 2), Early(Numbers(4), 1)]
stoker.install()
stoker.install()


@contextlib.contextmanager
def notices():
    lines = []
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        yield lines
    lines += errors.getvalue().splitlines()


def check_every_name_makes_stokers_loader():
    for kind in (DataLoader, torch.utils.data.DataLoader, torch_module.DataLoader, DataLoader[int]):
        loader = kind(Numbers(4), num_workers=1)
        assert isinstance(loader, stoker.DataLoader)
        assert isinstance(loader, DataLoader)
        assert runs_on_stoker(iter(loader))
    same(list(inspect.signature(DataLoader).parameters), STOCK_SIGNATURE)


def check_the_batches_and_the_random_stream_are_stocks():
    same(shuffled(), STOCK_ORDER)


def check_loaders_that_already_exist():
    for loader in OLD:
        same(plain(list(loader)), [[0, 1], [2, 3]])
        same(loader.stats().samples, 4)


def check_subclasses_from_before_and_after():
    class Late(Early):
        pass

    class ByName(DataLoader):
        def __init__(self, dataset, scale):
            DataLoader.__init__(self, dataset, batch_size=2)

        def __iter__(self):
            self.inner = DataLoader.__iter__(self)
            return (batch * 10 for batch in self.inner)

    for kind in (Early, Late, ByName):
        loader = kind(Numbers(4), 10)
        same(plain(list(loader)), [[0, 10], [20, 30]])
        assert type(loader) is kind
        assert runs_on_stoker(loader.inner)


def check_stokers_options_can_be_given():
    loader = DataLoader(Numbers(4, bad=[1]), 4, on_error="skip")
    same((loader.on_error, plain(list(loader))), ("skip", [[0, 2, 3]]))


def check_a_subclass_keeps_its_own_attributes():
    class Own(DataLoader):
        def __init__(self, dataset):
            self.device, self.threads = "meta", "many"
            super().__init__(dataset, batch_size=2, num_workers=1)
            self.backend, self.memory = "cv2", []

    loader = Own(Numbers(4))
    same(plain(list(loader)), [[0, 1], [2, 3]])
    same((loader.device, loader.threads, loader.backend), ("meta", "many", "cv2"))
    assert not hasattr(DataLoader(Numbers(4)), "device")


def check_loaders_pickle_and_copy():
    loader = DataLoader(Numbers(4), 2, threads=3)
    for twin in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), copy.copy(loader)):
        same((twin.threads, plain(list(twin))), (3, [[0, 1], [2, 3]]))


class OwnIterator(torch_module._SingleProcessDataLoaderIter):
    pass


class Peeker:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return (self.batches._next_data() for _ in range(2))


def check_a_loader_that_uses_private_names_stays_stock():
    class Overrides(DataLoader):
        def _get_iterator(self):
            return super()._get_iterator()

    class Reaches(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            assert batches._num_yielded == 0
            return batches

    class Makes(DataLoader):
        def __iter__(self):
            return OwnIterator(self)

    class Wraps(DataLoader):
        def __iter__(self):
            return iter(Peeker(super().__iter__()))

    class Served(DataLoader):
        pass

    Served(Numbers(1))

    class BelowServed(Served):
        def _get_iterator(self):
            return OwnIterator(self)

    class Explicit(stoker.DataLoader):
        def _get_iterator(self):
            return OwnIterator(self)

    for kind in (Overrides, Reaches, Makes, Wraps, BelowServed, Explicit):
        with notices() as lines:
            for _ in range(2):
                batches = iter(kind(Numbers(4), 2))
                assert not runs_on_stoker(batches)
                same(plain(list(batches)), [[0, 1], [2, 3]])
        assert len(lines) == 1, lines
        assert lines[0].startswith(f"stoker: {kind.__name__} stays on torch's"), lines


def check_a_loop_that_reaches_into_its_iterator():
    with notices() as lines:
        batches = iter(DataLoader(Numbers(4), num_workers=1))
    same(batches._rcvd_idx, 0)
    assert len(lines) == 1
    assert "_rcvd_idx" in lines[0]


def check_a_private_name_of_the_subclasss_own_is_no_reason():
    class Rewinds(DataLoader):
        def _reset(self):
            self.batches = iter(self)

        def rewind(self):
            self._reset()

    loader = Rewinds(Numbers(2))
    loader.rewind()
    assert runs_on_stoker(loader.batches)


def check_a_mixin_is_not_hidden():
    class Counted:
        def stats(self):
            return "the mixin's"

    class Mixed(DataLoader, Counted):
        pass

    with notices() as lines:
        loader = Mixed(Numbers(2))
        same((loader.stats(), flat(plain(list(loader)))), ("the mixin's", [0, 1]))
    assert len(lines) == 1


def check_a_datapipe_stays_stock():
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(4))
    with notices() as lines:
        same(plain(list(DataLoader(pipe, 2))), [[0, 1], [2, 3]])
    assert "DataPipe" in lines[0]


def check_disabling_sends_every_loader_back():
    os.environ["STOKER_DISABLE"] = "1"
    try:
        for kind in (DataLoader, stoker.DataLoader):
            assert next(iter(kind(Numbers(4), num_workers=1))).is_shared()
        mix = stoker.Mix([Numbers(4), Numbers(3, 100)], batch_sizes=[2, 3])
        for size in (1, None):
            batches = plain(list(stoker.DataLoader(mix, size, num_workers=1)))
            same(batches, [[0, 1], [2, 3], [100, 101, 102]])
    finally:
        del os.environ["STOKER_DISABLE"]


if __name__ == "__main__":
    run_checks(globals())
