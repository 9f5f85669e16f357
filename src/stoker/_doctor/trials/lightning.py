"""Leads a Lightning Trainer to its training loader, with no batch loaded and nothing written."""

import contextlib
import functools
import importlib
import sys
from typing import Any

from stoker._launch.hooks import after_import
from stoker._util.patching import wrap


def watch(folder: str) -> None:
    """`folder` stands in for the loggers' own."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(f"{package}.trainer.trainer", functools.partial(_adapt, package, folder))


def _adapt(package: str, folder: str) -> None:
    def run(original: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        dummy = importlib.import_module(f"{package}.loggers.logger").DummyLogger
        silent = type("DummyLogger", (dummy,), {"save_dir": folder, "log_dir": folder})
        trainer.loggers = [silent() for _ in trainer.loggers]
        return original(trainer, *arguments, **options)

    trainer = sys.modules[f"{package}.trainer.trainer"].Trainer
    wrap(trainer, "save_checkpoint", _skip)
    wrap(trainer, "_run_sanity_check", _skip)
    wrap(trainer, "_run", run)
    wrap(sys.modules[f"{package}.loops.fit_loop"]._FitLoop, "setup_data", _with_validation)


def _skip(*arguments: Any, **options: Any) -> None:
    pass


def _with_validation(original: Any, fit_loop: Any) -> None:
    """This iterates over the training loader, so the validation loaders are built first."""
    trainer = fit_loop.trainer
    stage, trainer.validating = trainer.state.stage, True
    with contextlib.suppress(Exception):  # They may need what `train_dataloader` sets up.
        fit_loop.epoch_loop.val_loop.setup_data()
    trainer.state.stage = stage
    original(fit_loop)
