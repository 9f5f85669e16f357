"""A look for signs that the ranks hold parts of one model, and so should get the same data."""

import gc
import sys

from stoker._inspect.objects import is_a

_DATA_PARALLEL = ("dp", "data", "ddp", "fsdp", "hsdp", "replicate", "shard")


def splits_a_model() -> bool:
    """It goes through all objects, so it is for asking once."""
    objects = gc.get_objects()
    kind = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", None)
    for mesh in (one for one in objects if type(one) is kind):
        modules = {type(one).__name__ for one in objects if is_a(one, "torch.nn", "Module")}
        is_wrapped = any("FSDP" in name or "DataParallel" in name for name in modules)
        names = mesh.mesh_dim_names or ["data" if is_wrapped else "model"] * mesh.ndim
        sizes = zip(names, mesh.shape, strict=True)
        if any(size > 1 and not name.startswith(_DATA_PARALLEL) for name, size in sizes):
            return True
    return "megatron.core" in sys.modules  # It has process groups of its own, and no mesh.
