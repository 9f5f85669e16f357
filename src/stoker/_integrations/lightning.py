"""Adapts Lightning, under either of its package names, where its own protocols fall short.

It passes a `Zip` by when it shards loaders, keeps only rank 0's loader states, and asks for those
after it has read a stream one batch ahead. Where a release lacks a name used here, Lightning
treats stoker's loader as it does any other.
"""

import sys
from collections.abc import Callable
from typing import Any

from stoker._engine.turns.shares import tell_ranks
from stoker._inspect.objects import package_of
from stoker._integrations import lightning_checkpoints
from stoker._integrations.adoption import take_after
from stoker._loader.data_loader import DataLoader, with_plain_batches
from stoker._loader.zip import Zip
from stoker._sampling.buckets import Buckets
from stoker._sampling.mix import Mix
from stoker._util.patching import attribute_set, wrap


def adapt(trainer_module: Any) -> None:
    package = trainer_module.__name__.removesuffix(".trainer.trainer")

    def find(module: str, name: str) -> Any:
        return getattr(sys.modules.get(f"{package}.{module}"), name, None)

    connector = sys.modules.get(f"{package}.trainer.connectors.data_connector")
    if hasattr(connector, "_process_dataloader"):
        wrap(connector, "_process_dataloader", _process, everywhere=True)
    if iterators := find("utilities.combined_loader", "_ModeIterator"):
        wrap(iterators, "__reduce_ex__", _reduce)
    fetchers = sys.modules.get(f"{package}.loops.fetchers")
    lightning_checkpoints.adapt(find("loops.fit_loop", "_FitLoop"), fetchers)


def _process(
    process: Callable[..., Any], trainer: Any, trainer_fn: Any, stage: Any, dataloader: Any
) -> Any:
    """Lightning shards a loader here, by rebuilding it, and seeds its workers."""
    if type(dataloader) is Zip:
        return _process_zip(dataloader, lambda x: _process(process, trainer, trainer_fn, stage, x))
    ranks = getattr(trainer, "distributed_sampler_kwargs", None)
    if ranks and 0 < ranks["num_replicas"] < trainer.world_size:  # The model is split.
        tell_ranks(dataloader, ranks["rank"], ranks["num_replicas"])
    if isinstance(getattr(dataloader, "batch_sampler", None), Buckets):  # It shards itself.
        with attribute_set(trainer._accelerator_connector, "use_distributed_sampler", False):
            stage = stage.TESTING if stage == stage.PREDICTING else stage
            return process(trainer, trainer_fn, stage, dataloader)
    if not issubclass(type(dataloader), DataLoader):
        return process(trainer, trainer_fn, stage, dataloader)
    is_mix = isinstance(vars(dataloader).get("dataset"), Mix)
    if is_mix and stage == stage.PREDICTING and with_plain_batches(dataloader) is not dataloader:
        stage = stage.TESTING  # It makes its own batches, where predicting would impose others.
    rebuilt = process(trainer, trainer_fn, stage, dataloader)
    if rebuilt is not dataloader and issubclass(type(rebuilt), DataLoader):
        # Lightning drops the options of a subclass that takes them as `**kwargs`.
        take_after(rebuilt, dataloader, stands_in=True)
    return rebuilt


def _process_zip(zipped: Any, process: Callable[[Any], Any]) -> Any:
    zipped.close()  # Lightning has just started it, to see whether it is iterable.
    loaders = [process(loader) for loader in zipped._loaders]
    if all(new is old for new, old in zip(loaders, zipped._loaders, strict=True)):
        return zipped
    named = dict(zip(zipped._names, loaders, strict=True))
    return Zip(named if zipped._keyed else loaders, mode=zipped._mode)


def _reduce(reduce: Callable[..., Any], combined: Any, protocol: int) -> Any:
    """Pickle a combined loader without stoker's live iterators, as Lightning does torch's."""
    reduced = reduce(combined, protocol)
    state = reduced[2]
    if isinstance(state, dict) and "iterators" in state:
        state["iterators"] = [
            None if package_of(type(one)) == "stoker" else one for one in state["iterators"]
        ]
    return reduced
