"""Adapters for torch, Lightning and Accelerate. Importing this package imports none of them."""

import functools
import importlib
import sys

from stoker._launch.hooks import after_import

# The module of a framework that must have run -> our module that then adapts it.
_ADAPTERS = {
    "accelerate.checkpointing": "accelerate_checkpoints",
    "accelerate.data_loader": "accelerate",
    "lightning.fabric.fabric": "fabric",
    "lightning.pytorch.trainer.trainer": "lightning",
    "lightning_fabric.fabric": "fabric",
    "pytorch_lightning.trainer.trainer": "lightning",
    "torch.utils.data.distributed": "torch_sampler",
}


def watch_frameworks() -> None:
    """Adapt each framework once it is imported, whether that was before stoker or comes later."""
    for module, adapter in _ADAPTERS.items():
        after_import(module, functools.partial(_adapt, adapter, module))


def _adapt(adapter: str, module: str) -> None:
    importlib.import_module(f"{__name__}.{adapter}").adapt(sys.modules[module])
