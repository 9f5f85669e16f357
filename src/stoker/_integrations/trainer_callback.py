"""The Hugging Face Trainer callback that logs the training loader's statistics."""

from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from stoker._integrations.loader_numbers import numbers_of
from stoker._util.patching import wrap


class TrainerStats(TrainerCallback):
    """A callback that adds the loader's `stats().as_dict()` to each log entry, under `prefix`."""

    __module__ = "stoker.callbacks"

    def __init__(self, prefix: str = "loader/") -> None:
        self.prefix = prefix


def _log(log: Callable[..., Any], handler: Any, args: Any, state: Any, *more: Any) -> Any:
    """The Trainer's own reporters come before any callback, so this is done ahead of them all."""
    for callback in handler.callbacks:
        if isinstance(callback, TrainerStats):
            numbers = numbers_of(handler.train_dataloader, callback.prefix)
            for entry in (more[1], *state.log_history[-1:]):
                entry.update(numbers)
    return log(handler, args, state, *more)


wrap(CallbackHandler, "on_log", _log)
