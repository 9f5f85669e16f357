"""A Lightning module that notes its batches, and a way to resume it from every step."""

import logging
import warnings
from pathlib import Path

import lightning
import torch
from integration_data import plain
from integration_kit import same

logging.disable(logging.WARNING)
warnings.simplefilter("ignore")


class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.trained, self.validated = [], []

    def training_step(self, batch, number):
        self.trained.append(plain(batch))
        return self.weight.sum()

    def predict_step(self, batch, number):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Scoring(Noting):
    def on_validation_epoch_start(self):
        self.validated = []

    def validation_step(self, batch, number):
        self.validated.append(batch)

    def on_validation_epoch_end(self):
        self.gathered = self.trainer.val_dataloaders.gather(torch.cat(self.validated)).tolist()


class Hooks(lightning.LightningDataModule):
    """Makes its loaders inside the hooks, where Lightning records their arguments."""

    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make()

    val_dataloader = predict_dataloader = train_dataloader


class SaveAlways(lightning.Callback):
    def __init__(self):
        self.saved = {}  # The file, and how many steps came before it.

    def save(self, trainer, module, name):
        trainer.save_checkpoint(path := Path(f"{name}-{len(module.trained)}.ckpt"))
        self.saved[path] = len(module.trained)

    def on_train_batch_end(self, trainer, module, *_):
        self.save(trainer, module, "step")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, module, "epoch")


def trainer(**options):
    if torch.distributed.is_initialized():
        options = {"strategy": "ddp", "devices": torch.distributed.get_world_size()} | options
    silent = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0}
    return lightning.Trainer(**dict.fromkeys(silent, False) | defaults | options)


def fit(make, checkpoint=None, **options):
    trainer(**options).fit(module := Noting(), datamodule=Hooks(make), ckpt_path=checkpoint)
    return module.trained


def assert_resumes(make, *, after=None, **options):
    """From each checkpoint of two epochs, or from those `after` these counts of steps."""
    saver = SaveAlways()
    whole = fit(make, callbacks=[saver], max_epochs=2, **options)
    tried = [(p, n) for p, n in saver.saved.items() if n < len(whole) and n in (after or [n])]
    assert tried
    for path, steps in tried:
        same((path.name, fit(make, path, max_epochs=2, **options)), (path.name, whole[steps:]))
    return whole


def seeded():
    return torch.Generator().manual_seed(5)
