"""Lightning in one process."""

import contextlib
import csv
import multiprocessing
import os
import pickle
import warnings

import lightning
import torch
from integration_data import Counting, Noisy, Numbers, Threaded, flat, plain
from integration_kit import run_checks, same
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning_kit import (
    Hooks,
    Noting,
    SaveAlways,
    Scoring,
    assert_resumes,
    fit,
    seeded,
    trainer,
)
from torch.utils.data import DataLoader as Stock

import stoker

OPTIONS = {"threads": 2, "memory": "1GB", "device": "cpu", "on_error": "skip", "backend": "local"}


def assert_predicts_with_options(**source):
    predicting = trainer()
    same(flat(plain(predicting.predict(Noting(), **source))), [0, 2, 3, 4, 5])
    rebuilt = predicting.predict_dataloaders
    assert type(rebuilt.batch_sampler).__name__ == "_IndexBatchSamplerWrapper"
    same({name: getattr(rebuilt, name) for name in OPTIONS}, OPTIONS)


def with_options(kind=None):
    return (kind or stoker.DataLoader)(Threaded(6, bad=[1]), batch_size=3, num_workers=1, **OPTIONS)


def as_if_fresh(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    same(process.exitcode, 0)


def check_options_survive_when_stoker_is_first_used_inside_a_hook():
    as_if_fresh(lambda: assert_predicts_with_options(datamodule=Hooks(with_options)))


def check_a_fresh_process_resumes_though_its_loader_comes_after_the_checkpoint():
    def make():
        return stoker.DataLoader(stoker.Mix([Numbers(9)], [1], length=3), 3)

    as_if_fresh(lambda: fit(make, callbacks=[SaveAlways()]))
    as_if_fresh(lambda: same(fit(make, "epoch-1.ckpt", max_epochs=2), [[3, 4, 5]]))


def check_resume_after_max_steps():
    def make():
        return stoker.DataLoader(Numbers(8), 2)

    stopped = trainer(max_steps=2)
    stopped.fit(Noting(), datamodule=Hooks(make))
    stopped.save_checkpoint("stopped.ckpt")
    same(fit(make, "stopped.ckpt", max_steps=5, max_epochs=-1), [[4, 5], [6, 7], [0, 1]])
    # Without max_steps, Lightning takes the stopped epoch for a finished one.
    same(flat(fit(make, "stopped.ckpt", max_epochs=2)), list(range(8)))


def check_options_survive_the_rebuild():
    class Passing(stoker.DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)

    for kind in (stoker.DataLoader, Passing):
        assert_predicts_with_options(dataloaders=with_options(kind))
        assert_predicts_with_options(datamodule=Hooks(lambda kind=kind: with_options(kind)))


def check_fit_gets_stocks_batches():
    def batches(kind):
        torch.manual_seed(0)
        return fit(lambda: kind(Numbers(10), 3, shuffle=True, num_workers=2), max_epochs=3)

    same(batches(stoker.DataLoader), batches(Stock))


def check_validate_and_stop_persistent_workers():
    import psutil

    loader = stoker.DataLoader(Numbers(7), 3, num_workers=2, persistent_workers=True)
    trainer().validate(module := Scoring(), loader, verbose=False)
    same(module.gathered, list(range(7)))
    same(psutil.Process().children(), [])


def check_resume_with_shuffling_and_augmentation():
    lightning.seed_everything(1, workers=True, verbose=False)
    try:
        assert_resumes(
            lambda: stoker.DataLoader(Noisy(7), 2, shuffle=True, num_workers=2, generator=seeded())
        )
    finally:
        del os.environ["PL_SEED_WORKERS"]


def check_resume_the_epoch_with_the_global_generator():
    def make():
        return stoker.DataLoader(Numbers(12), 2, shuffle=True)

    whole = fit(make, callbacks=[SaveAlways()])
    same(fit(make, "step-2.ckpt"), whole[2:])


def check_resume_when_lightning_cuts_the_epoch_short():
    def make():
        return stoker.DataLoader(Numbers(8), 2, shuffle=True, generator=seeded())

    assert_resumes(make, limit_train_batches=3)
    assert_resumes(lambda: stoker.Zip([make(), make()]), limit_train_batches=3)


def check_resume_a_stream_that_lightning_reads_ahead():
    assert_resumes(lambda: stoker.DataLoader(Counting(7), 2))
    assert_resumes(lambda: stoker.DataLoader(Counting(8), 2, num_workers=2), after=[1, 3])


def check_resume_a_mix():
    def make():
        mix = stoker.Mix([Numbers(9), Numbers(3, 100)], [1, 1], length=6, batch_sizes=[3, 2])
        return stoker.DataLoader(mix, shuffle=True, generator=seeded())

    whole = assert_resumes(make)
    assert all(len({value >= 100 for value in batch}) == 1 for batch in whole)
    same(len({value for value in flat(whole) if value < 100}), 6)


def check_resume_a_zip():
    def make():
        sizes = {"long": 8, "short": 4}
        loaders = {
            name: stoker.DataLoader(
                Numbers(size), 2, shuffle=True, num_workers=1, generator=seeded()
            )
            for name, size in sizes.items()
        }
        return stoker.Zip(loaders, mode="cycle")

    whole = assert_resumes(make, after=[1, 3, 4])
    same(sorted(flat(step["long"] for step in whole[:4])), list(range(8)))


def check_predict_on_a_mix_with_batch_sizes():
    mix = stoker.Mix([Numbers(4), Numbers(3, 100)], batch_sizes=[2, 3])
    predictions = trainer().predict(Noting(), stoker.DataLoader(mix))
    same(plain(predictions), [[0, 1], [2, 3], [100, 101, 102]])


def check_a_trainer_pickles_in_the_middle_of_an_epoch():
    fitting = trainer(max_steps=1)
    fitting.fit(Noting(), stoker.DataLoader(Numbers(6), 2))
    iter(fitting.fit_loop._combined_loader)
    same(pickle.loads(pickle.dumps(fitting)).global_step, 1)


def check_a_checkpoint_from_another_dataset_is_refused_unless_stoker_is_disabled():
    fit(lambda: stoker.DataLoader(Numbers(6), 2), callbacks=[SaveAlways()])
    try:
        fit(lambda: stoker.DataLoader(Numbers(8), 2), "step-1.ckpt")
    except stoker.StokerError as error:
        assert "another dataset" in str(error)
    else:
        raise AssertionError("it was not refused")
    os.environ["STOKER_DISABLE"] = "1"
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            same(fit(lambda: stoker.DataLoader(Numbers(6), 2), "step-1.ckpt"), [[0, 1], [2, 3]])
    finally:
        del os.environ["STOKER_DISABLE"]
    assert any("afresh" in str(one.message) for one in caught)


def check_the_other_package_name():
    import pytorch_lightning

    class Passing(stoker.DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)

    class Echo(pytorch_lightning.LightningModule):
        def predict_step(self, batch, number):
            return batch

    predicting = pytorch_lightning.Trainer(accelerator="cpu", barebones=True)
    same(flat(plain(predicting.predict(Echo(), with_options(Passing)))), [0, 2, 3, 4, 5])


def check_under_install_checkpoints_stay_exchangeable():
    """Last, since there is no way back from `install`."""

    def make(count=6):
        return Stock(Numbers(count), batch_size=2)

    fit(make, callbacks=[SaveAlways()])
    os.rename("step-1.ckpt", "stock.ckpt")
    stoker.install()
    same(fit(make, "stock.ckpt"), [[0, 1], [2, 3]])
    assert_resumes(make)
    saved = torch.load("step-1.ckpt", weights_only=True)
    assert "combined_loader" not in saved["loops"]["fit_loop"]["state_dict"]
    same(fit(lambda: make(8), "step-1.ckpt"), [[0, 1], [2, 3], [4, 5]])
    same(flat(plain(trainer().predict(Noting(), datamodule=Hooks(make)))), list(range(6)))

    class Wrapper(Stock):
        def __init__(self, inner):
            self.inner, self.num_workers, self.multiprocessing_context = inner, 0, None
            self.persistent_workers = False

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return len(self.inner)

    same(len(fit(lambda: Wrapper(make()), callbacks=[SaveAlways()])), 3)


def check_a_step_that_a_checkpoint_interrupts_gets_its_batch_again():
    class Interrupted(Noting):
        def training_step(self, batch, number):
            self.trainer.save_checkpoint(f"inside-{len(self.trained)}.ckpt")
            return super().training_step(batch, number)

    for dataset, options in ((Numbers(6), {"shuffle": True}), (Counting(6), {})):

        def make(dataset=dataset, options=options):
            return stoker.DataLoader(dataset, 2, generator=seeded(), **options)

        trainer(max_epochs=2).fit(module := Interrupted(), datamodule=Hooks(make))
        same(module.trained, fit(make, max_epochs=2))  # Saving changes no later batch.
        for steps in range(6):
            resumed = fit(make, f"inside-{steps}.ckpt", max_epochs=2)
            same((steps, resumed), (steps, module.trained[steps:]))


def check_a_step_that_raised_gets_its_batch_again():
    class Failing(Noting):
        def training_step(self, batch, number):
            if number == 2:
                raise MemoryError
            return super().training_step(batch, number)

    def make():
        return stoker.DataLoader(Numbers(10), 2, shuffle=True, generator=seeded())

    with contextlib.suppress(MemoryError):
        trainer(callbacks=[OnExceptionCheckpoint(".", "failed")], enable_checkpointing=True).fit(
            Failing(), make()
        )
    same(fit(make, "failed.ckpt"), fit(make)[2:])


def check_the_callback_logs_each_loaders_rates():
    from lightning.pytorch.loggers import CSVLogger

    from stoker.callbacks import LightningStats

    options = {"logger": CSVLogger("."), "callbacks": [LightningStats()], "log_every_n_steps": 2}
    loaders = [stoker.DataLoader(Numbers(count), 2) for count in (8, 6)]
    trainer(**options).fit(Scoring(), *loaders)
    with open("lightning_logs/version_0/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    same([row["loader/train/samples"] for row in rows], ["4.0", "8.0", "", "8.0"])
    assert float(rows[2]["loader/val/samples_per_second"]) > 0


if __name__ == "__main__":
    run_checks(globals())
