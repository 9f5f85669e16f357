"""What a local worker would inherit from the trainer, and an actor has to be told."""

import contextlib
import functools
import os
import re
import sys
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from stoker._backends.local.wire import InheritedState
from stoker._system.host import has_joined
from stoker._util.patching import items_set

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
_OF_THE_HOST = re.compile(r"^(RAY_|CUDA_|LD_|PYTHON|(PATH|HOME|TMPDIR)$)|_VISIBLE_")
_BACKEND = "stoker"


class ActorEnvironment(NamedTuple):
    """What an actor takes over from the trainer's process."""

    variables: dict[str, str]
    storage: list[dict[str, str]]  # For each of `_STORAGE_VARIABLES`, if it is needed.
    folder: str | None
    path: list[str]
    group: tuple[int, int] | None  # The trainer's rank, and the number of ranks.
    default_dtype: torch.dtype


def here(reads_s3: bool) -> ActorEnvironment:
    """Of the shell's variables only the rank travels, and the keys to a pack that is on S3."""
    variables = _picked(_RANK_VARIABLES) | _set_by_script()
    storage = [_picked(group) for group in _STORAGE_VARIABLES if reads_s3]
    _, folder, path = InheritedState.here()
    group = (dist.get_rank(), dist.get_world_size()) if has_joined() else None
    return ActorEnvironment(variables, storage, folder, path, group, torch.get_default_dtype())


def _picked(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _set_by_script() -> dict[str, str]:
    try:
        at_start = psutil.Process().environ()
    except psutil.Error:
        return {}
    if "PATH" not in at_start:  # A process title has overwritten the record.
        return {}
    changed = os.environ.items() - at_start.items()
    return {name: value for name, value in changed if not _OF_THE_HOST.search(name)}


def enter(setting: ActorEnvironment, undo: contextlib.ExitStack) -> None:
    variables = dict(setting.variables)
    for group, values in zip(_STORAGE_VARIABLES, setting.storage, strict=False):
        if not _picked(group):
            variables |= values
    undo.enter_context(items_set(os.environ, variables))
    if setting.folder is not None:
        with contextlib.suppress(OSError):
            os.chdir(setting.folder)
    # Last, since the node may have packages of its own.
    sys.path += [entry for entry in setting.path if entry not in sys.path]
    torch.set_default_dtype(setting.default_dtype)
    if setting.group is not None and dist.is_available() and not dist.is_initialized():
        _show_rank(*setting.group)
        undo.callback(_hide_rank)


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
        return dist.ProcessGroup(rank, world_size)  # type: ignore[call-arg, arg-type, unused-ignore]

    dist.Backend.register_backend(_BACKEND, make, devices=["cpu"])
