"""A look for signs that the ranks hold parts of one model, and so should get the same data."""

import gc
import sys

from stoker._inspect.objects import is_a

_DATA_PARALLEL = ("dp", "data", "ddp", "fsdp", "hsdp", "replicate", "shard", "batch")
_MODEL_PARALLEL = ("tp", "tensor", "pp", "pipe", "cp", "context", "sp", "seq", "mp", "model")


def splits_a_model() -> bool:
    """Whether the ranks hold parts of one model. It goes through all objects, so ask once."""
    megatron = sys.modules.get("megatron.core.parallel_state")  # It has groups, and no mesh.
    if megatron is not None and megatron.model_parallel_is_initialized():
        world = sys.modules["torch.distributed"].get_world_size()
        return megatron.get_data_parallel_world_size() < world
    if not _has_a_model_dimension():
        return False
    gc.collect()  # The mesh may be one that the program has dropped.
    return _has_a_model_dimension()


def _has_a_model_dimension() -> bool:
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    names = {
        name.lower()
        for mesh in (gc.get_referrers(kind) if kind else ())
        if type(mesh) is kind and hasattr(mesh, "mesh_dim_names")
        for name, size in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, strict=True)
        if size > 1 and not name.lower().startswith(_DATA_PARALLEL)
    }
    if not names or any(name.startswith(_MODEL_PARALLEL) for name in names):
        return bool(names)
    modules = {type(one).__name__ for one in gc.get_objects() if is_a(one, "torch.nn", "Module")}
    return not any("FSDP" in name or "DataParallel" in name for name in modules)
