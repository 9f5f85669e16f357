"""Gives each rank a file of its own for its loaders' states in `Accelerator.save_state`.

Accelerate has every rank write to the same file, which ends up as any one's, or as a mixture.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from stoker._loader.data_loader import DataLoader
from stoker._util.patching import attribute_set, wrap


def adapt(module: str) -> None:
    wrap(sys.modules[module], "save_accelerator_state", _save, everywhere=True)
    wrap(sys.modules[module], "load_accelerator_state", _load, everywhere=True)


def _save(save: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    files = _own_files(inspect.signature(save).bind(*arguments, **options).arguments)
    with _hidden_from_accelerate(files):
        result = save(*arguments, **options)
    for path, loader in files.items():
        torch.save(loader.state_dict(), path)
    return result


def _load(load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    files = _own_files(inspect.signature(load).bind(*arguments, **options).arguments)
    files = {path: loader for path, loader in files.items() if path.exists()}
    with _hidden_from_accelerate(files):
        result = load(*arguments, **options)
    for path, loader in files.items():
        loader.load_state_dict(torch.load(path, weights_only=True))
    return result


def _own_files(given: dict[str, Any]) -> dict[Path, Any]:
    """This rank's file for each of stoker's loaders. Rank 0 has none, and uses Accelerate's."""
    rank, folder = (
        given["process_index"],
        given["output_dir" if "output_dir" in given else "input_dir"],
    )
    return {
        Path(folder, f"dl_state_dict_{number}_rank_{rank}.bin"): loader
        for number, loader in enumerate(given["dataloaders"])
        if rank
        and getattr(loader, "use_stateful_dataloader", False)
        and type(getattr(loader, "base_dataloader", None)) is DataLoader
    }


@contextlib.contextmanager
def _hidden_from_accelerate(files: dict[Path, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for loader in files.values():
            undo.enter_context(attribute_set(loader, "use_stateful_dataloader", False))
        yield
