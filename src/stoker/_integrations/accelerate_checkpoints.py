"""Gives each rank a file of its own for its loaders' states in `Accelerator.save_state`.

Accelerate has every rank write to the same file, which ends up as any one's, or as a mixture.
"""

import contextlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from stoker._loader.data_loader import DataLoader
from stoker._util.patching import attribute_set, wrap


def adapt(module: Any) -> None:
    for name in ("save_accelerator_state", "load_accelerator_state"):
        wrap(module, name, _with_own_files, everywhere=True)


def _with_own_files(save_or_load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Hide stoker's loaders from Accelerate, and use this rank's files. Rank 0 has none."""
    given = inspect.signature(save_or_load).bind(*arguments, **options).arguments
    saves, rank = "output_dir" in given, given["process_index"]
    folder, files = given["output_dir" if saves else "input_dir"], {}
    with contextlib.ExitStack() as undo:
        for number, loader in enumerate(given["dataloaders"] if rank else ()):
            path = Path(folder, f"dl_state_dict_{number}_rank_{rank}.bin")
            is_stateful = getattr(loader, "use_stateful_dataloader", False)
            is_ours = type(getattr(loader, "base_dataloader", None)) is DataLoader
            if is_stateful and is_ours and (saves or path.exists()):
                files[path] = loader
                undo.enter_context(attribute_set(loader, "use_stateful_dataloader", False))
        result = save_or_load(*arguments, **options)
    for path, loader in files.items():
        if saves:
            torch.save(loader.state_dict(), path)
        else:
            loader.load_state_dict(torch.load(path, weights_only=True))
    return result
