"""The Lightning callback that logs the loaders' statistics."""

import importlib
import importlib.util
import sys
from typing import Any

from stoker._integrations.loader_numbers import numbers_of

_IS_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
)
_Callback: Any = importlib.import_module(
    "pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch"
).Callback


class LightningStats(_Callback):
    """A callback that logs the first rank's `stats().as_dict()` to the trainer's loggers.

    It does so every `log_every_n_steps` batches and after each epoch, under `prefix`.
    """

    __module__ = "stoker.callbacks"

    def __init__(self, prefix: str = "loader/") -> None:
        self.prefix = prefix

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.log_every_n_steps and not (batch_idx + 1) % trainer.log_every_n_steps:
            self._log(trainer, trainer.train_dataloader, "train/")

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._log(trainer, trainer.train_dataloader, "train/")

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._log(trainer, trainer.val_dataloaders, "val/")

    def _log(self, trainer: Any, loaders: Any, stage: str) -> None:
        if trainer.is_global_zero and (numbers := numbers_of(loaders, self.prefix + stage)):
            for logger in trainer.loggers:
                logger.log_metrics(numbers, step=trainer.global_step)
