"""Callbacks that log `loader.stats()`. Each imports its framework when it is first named."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from stoker._integrations.lightning_callback import LightningStats as LightningStats
    from stoker._integrations.trainer_callback import TrainerStats as TrainerStats

_HOMES = {"LightningStats": "lightning_callback", "TrainerStats": "trainer_callback"}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"stoker._integrations.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
