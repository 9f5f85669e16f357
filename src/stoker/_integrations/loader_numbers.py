"""The numbers that the logging callbacks take from whatever a framework holds as its loaders."""

from collections.abc import Mapping
from typing import Any

from stoker._engine.loader_state import loader_state_of
from stoker._loader.data_loader import DataLoader, in_use
from stoker._loader.zip import Zip


def numbers_of(loaders: Any, prefix: str) -> dict[str, float]:
    """Each loader in a list, a dict or a Zip gets its number or key after the prefix."""
    loaders = getattr(loaders, "base_dataloader", loaders)  # Accelerate's wrapper.
    if isinstance(loaders, Zip):
        loaders = dict(zip(loaders._names, loaders._loaders, strict=True))
    if isinstance(loaders, Mapping | list | tuple):
        named = loaders.items() if isinstance(loaders, Mapping) else enumerate(loaders)
        return {k: v for name, one in named for k, v in numbers_of(one, f"{prefix}{name}/").items()}
    if isinstance(loaders, DataLoader):
        loaders = in_use(loaders)
    if "_loader_state" not in getattr(loaders, "__dict__", ()):
        return {}
    stats = loader_state_of(loaders).stats
    numbers = stats.as_dict() if stats.batches else {}
    return {prefix + name: float(value) for name, value in numbers.items()}
