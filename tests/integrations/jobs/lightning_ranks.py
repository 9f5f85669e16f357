"""Lightning's DDP on two gloo ranks."""

from stoker import DataLoader  # noqa: F401 (here stoker comes first, and Lightning later)

# isort: split
import itertools
import os
import time
from pathlib import Path
from unittest import mock

import torch
from integration_data import Counting, Noisy, Numbers, Threaded, flat, plain
from integration_kit import of_all_ranks, run_checks, same
from lightning import fabric
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_kit import Hooks, Noting, Scoring, assert_resumes, fit, seeded, trainer
from torch.utils.data import WeightedRandomSampler

import stoker
from stoker._checkpoint import stream_deal


def check_options_survive_the_injected_sampler():
    def make():
        dataset = Threaded(12, bad=[5])
        return stoker.DataLoader(dataset, 3, num_workers=1, threads=2, on_error="skip")

    trainer().fit(outside := Noting(), make())
    for trained in (outside.trained, fit(make)):
        same(sorted(flat(flat(of_all_ranks(trained)))), [n for n in range(12) if n != 5])


def check_gather_is_exact():
    for count in (1, 37):
        loader = stoker.DataLoader(Numbers(count), 4, num_workers=1)
        validating = trainer()
        validating.validate(module := Scoring(), loader, verbose=False)
        same(module.gathered, list(range(count)))
        # The loader that Lightning was given answers for the copy that it ran.
        same(loader.gather(torch.cat(module.validated)).tolist(), list(range(count)))


def check_gather_is_exact_with_stoker_disabled():
    with mock.patch.dict(os.environ, STOKER_DISABLE="1"):
        trainer().validate(module := Scoring(), stoker.DataLoader(Numbers(7), 2), verbose=False)
    same(module.gathered, list(range(7)))


def check_gather_during_fit():
    data = Hooks(lambda: stoker.DataLoader(Numbers(7), 2))
    trainer(num_sanity_val_steps=2, max_epochs=2).fit(module := Scoring(), datamodule=data)
    same(module.gathered, list(range(7)))


def check_predict_repeats_nothing():
    predictions = trainer().predict(Noting(), stoker.DataLoader(Numbers(7), 2, num_workers=1))
    same(sorted(flat(flat(of_all_ranks(plain(predictions))))), list(range(7)))


def check_resume():
    def make():
        return stoker.DataLoader(Noisy(12), 2, shuffle=True, num_workers=1, generator=seeded())

    whole = assert_resumes(make, after=[1, 3, 4])
    assert [value % 1000 for value in flat(whole[:3])] != [v % 1000 for v in flat(whole[3:])]


def check_resume_each_ranks_own_stream():
    rank = torch.distributed.get_rank()
    assert_resumes(lambda: stoker.DataLoader(Counting(12, rank, 2), 2), after=[1, 3, 4])


def check_resume_a_sampler_that_lightning_wraps():
    def make():
        sampler = WeightedRandomSampler(torch.ones(12), 12, generator=seeded())
        return stoker.DataLoader(Numbers(12), 2, sampler=sampler)

    assert_resumes(make, after=[1, 3, 4])


def check_a_mix_takes_one_source_a_step():
    def make():
        mix = stoker.Mix([Numbers(12), Numbers(8, 100)], batch_sizes=[3, 2])
        return stoker.DataLoader(mix, shuffle=True, num_workers=1)

    first, second = of_all_ranks(assert_resumes(make, after=[2])[:4])
    same([batch[0] >= 100 for batch in first], [batch[0] >= 100 for batch in second])
    same(sorted(flat(first + second)), [*range(12), *range(100, 108)])


def check_a_zip_is_sharded():
    def make():
        return stoker.Zip([stoker.DataLoader(Numbers(12, at), 2, num_workers=1) for at in (0, 100)])

    whole = assert_resumes(make, after=[2, 3])
    assert whole[:3] != whole[3:]
    seen = flat(flat(flat(of_all_ranks(whole[:3]))))
    same(sorted(seen), [*range(12), *range(100, 112)])


def wait_for(path):
    deadline = time.monotonic() + 30
    while not os.path.exists(path):
        assert time.monotonic() < deadline, "saving waited for this rank"
        time.sleep(0.01)


class Preempted(Noting):
    """Rank 0 saves inside step 3, while rank 1 stands before step `held_at`'s `backward`."""

    def __init__(self, path, held_at):
        super().__init__()
        self.path, self.held_at = path, held_at

    def training_step(self, batch, number):
        if self.global_rank == 1 and number == self.held_at:
            Path(f"{self.path}.held").touch()
            wait_for(self.path)
        if self.global_rank == 0 and number == 3:
            wait_for(f"{self.path}.held")
            # Lightning's own barrier, after the write, is where a real job would be killed.
            with mock.patch.object(self.trainer.strategy, "barrier"):
                self.trainer.save_checkpoint(self.path)
        return super().training_step(batch, number)


def check_saving_waits_for_no_rank_and_loses_no_batch():
    rank = torch.distributed.get_rank()
    loaders = {
        "stream": lambda: stoker.DataLoader(Counting(24, rank, 2), 2),
        "map": lambda: stoker.DataLoader(Noisy(24), 2, num_workers=1, generator=seeded()),
    }
    for (name, make), held_at in itertools.product(loaders.items(), (3, 0)):
        module = Preempted(f"{name}-{held_at}.ckpt", held_at)
        # While gradients accumulate, only Lightning's poll for SIGTERM keeps ranks in step.
        with mock.patch.object(_TrainingEpochLoop, "_broadcast_sigterm_tensor", create=True):
            trainer(accumulate_grad_batches=6).fit(module, datamodule=Hooks(make))
        same(fit(make, module.path), module.trained[3:])


def check_a_large_state_reaches_the_checkpoint():
    class Buffered(Counting):
        given = 0

        def __iter__(self):
            for number in list(super().__iter__())[self.given :]:
                self.given += 1
                yield number
            self.given = 0

        def state_dict(self):
            return {"given": self.given, "buffer": torch.zeros(2_400_000)}

        def load_state_dict(self, state):
            self.given = state["given"]

    rank = torch.distributed.get_rank()
    assert_resumes(lambda: stoker.DataLoader(Buffered(12, rank, 2), 2), after=[2, 3])


def check_buckets_shard_themselves_and_resume():
    def make(kind=stoker.DataLoader):
        return kind(Numbers(23), batch_sampler=stoker.Buckets([5, 5, 9] * 7 + [2, 2], 20))

    whole = assert_resumes(make, after=[1, 5])
    same(sorted(flat(flat(of_all_ranks(whole)))), sorted([*range(23)] * 2))
    assert whole[: len(whole) // 2] != whole[len(whole) // 2 :]
    stocks = fit(lambda: make(torch.utils.data.DataLoader))
    same(sorted(flat(flat(of_all_ranks(stocks)))), list(range(23)))
    predicted = plain(trainer().predict(Noting(), make()))
    same(sorted(flat(flat(of_all_ranks(predicted)))), list(range(23)))


def check_an_uneven_stream_resumes_here_and_on_one_rank():
    def make():
        shards = [range(0, 6), range(10, 16), range(20, 26)]
        dataset = stoker.Stream(shards, iter, shuffle_buffer=3)
        return stoker.DataLoader(dataset, 2, even_ranks="stop")

    whole = assert_resumes(make, after=[2, 4])
    seen = flat(flat(of_all_ranks(whole[:2])))
    saved = torch.load("step-2.ckpt")["loops"]["fit_loop"]["state_dict"]["stoker"]
    states = [entry["step"][0] for entry in saved["ranks"]]
    with mock.patch("torch.distributed.is_initialized", bool), mock.patch.dict(os.environ, RANK=""):
        (alone := make()).load_state_dict(stream_deal.with_peers(states[0], states))
        same(sorted(seen + flat(plain(list(alone)))), flat(alone.dataset.shards))


def check_ranks_that_split_a_model_get_the_same_batches():
    class Split(Noting):
        def configure_model(self):
            pass

    def loaders():
        yield stoker.DataLoader(stoker.Stream([range(8), range(8, 16)], iter), 2)
        yield stoker.DataLoader(Numbers(16), batch_sampler=stoker.Buckets([5] * 16, 20))

    sizes = {"data_parallel_size": 1, "tensor_parallel_size": 2}
    for loader, other in zip(loaders(), loaders(), strict=True):
        trainer(strategy=ModelParallelStrategy(**sizes)).fit(module := Split(), loader)
        strategy = fabric.strategies.ModelParallelStrategy(lambda model, mesh: model, **sizes)
        running = fabric.Fabric(accelerator="cpu", strategy=strategy, devices=2)
        running.launch()
        for own in (module.trained, plain(list(running.setup_dataloaders(other)))):
            first, second = of_all_ranks(own)
            same((first, sorted(flat(first))), (second, list(range(16))))


if __name__ == "__main__":
    run_checks(globals(), ranks=2)
