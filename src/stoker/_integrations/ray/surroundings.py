"""What a local worker would inherit from the trainer, and an actor has to be told."""

import contextlib
import functools
import os
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_RANK_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
)
# A node that has any variable of a group keeps its own settings for that group.
_STORAGE_VARIABLES = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("AWS_EC2_METADATA_DISABLED",),
)
_BACKEND = "stoker"


class Setting(NamedTuple):
    variables: dict[str, str]
    folder: str | None
    path: list[str]
    group: tuple[int, int] | None  # The trainer's rank, and the number of ranks.
    default_dtype: torch.dtype


def here(reads_s3: bool) -> Setting:
    """Of the environment, only the rank travels, and the keys to a pack that is on S3."""
    names = [*_RANK_VARIABLES, *(name for g in _STORAGE_VARIABLES for name in g if reads_s3)]
    variables = {name: os.environ[name] for name in names if name in os.environ}
    joined = dist.is_available() and dist.is_initialized()
    try:
        folder = os.getcwd()
    except OSError:
        folder = None
    return Setting(
        variables,
        folder,
        [str(entry) for entry in sys.path],
        (dist.get_rank(), dist.get_world_size()) if joined else None,
        torch.get_default_dtype(),
    )


def enter(setting: Setting, undo: contextlib.ExitStack) -> None:
    variables = dict(setting.variables)
    for group in _STORAGE_VARIABLES:
        if any(name in os.environ for name in group):
            for name in group:
                variables.pop(name, None)
    for name, value in variables.items():
        undo.callback(_set_variable, name, os.environ.get(name))
        os.environ[name] = value
    if setting.folder is not None:
        with contextlib.suppress(OSError):
            os.chdir(setting.folder)
    # Last, since the node may have packages of its own.
    sys.path += [entry for entry in setting.path if entry not in sys.path]
    torch.set_default_dtype(setting.default_dtype)
    if setting.group is not None and dist.is_available() and not dist.is_initialized():
        _show_rank(*setting.group)
        undo.callback(_hide_rank)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _show_rank(rank: int, world_size: int) -> None:
    """A stream that shards itself by `dist.get_rank()` would else give every rank all its items.

    The group has no peers and no collectives.
    """
    _register_backend()
    hook = sys.excepthook
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=rank, world_size=world_size)
    sys.excepthook = hook  # torch wraps it once more at each call.


def _hide_rank() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _register_backend() -> None:
    def make(store: Any, rank: int, world_size: int, timeout: Any) -> Any:
        return dist.ProcessGroup(rank, world_size)  # type: ignore[call-overload]

    dist.Backend.register_backend(_BACKEND, make, devices=["cpu"])
