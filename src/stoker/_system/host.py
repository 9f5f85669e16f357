"""The cores and memory that this process may use, and how many ranks share them."""

import contextlib
import ctypes
import math
import os
import re
import sys
from pathlib import Path

import psutil

_PROC = Path("/proc/self")
_MOST_AUTO_WORKERS = 16
_USUAL_RANKS_ON_HOST = 8
# What each launcher calls the count of ranks on a host, and a rank's number among them.
_LAUNCHERS = {
    "LOCAL_WORLD_SIZE": "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALNRANKS": "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_SIZE": "MV2_COMM_WORLD_LOCAL_RANK",
}


def allowed_cores() -> set[int]:
    """The cores that this process was given, before an OpenMP runtime bound its main thread."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores, places = os.sched_getaffinity(0), _openmp_places()
    # Under OMP_PROC_BIND or OMP_PLACES, importing torch binds the thread to the first place.
    return set().union(*places) if places and cores == places[0] else cores


def _openmp_places() -> list[set[int]]:
    runtime = ctypes.CDLL(None)  # torch loads its OpenMP runtime for all to see.
    if not hasattr(runtime, "omp_get_num_places") or not runtime.omp_get_proc_bind():
        return []
    places = []
    for place in range(runtime.omp_get_num_places()):
        cores = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, cores)
        places.append(set(cores))
    return places


def usable_cores() -> int:
    """Count the cores that affinity and any cgroup quota leave to this process."""
    return _within_quota(len(allowed_cores()))


def has_joined() -> bool:
    """Whether this process has a default process group. It does not import torch."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def ranks_on_host() -> int:
    """Count the training processes of this job that run on this host."""
    for name in _LAUNCHERS:
        if count := _count(name):
            return count
    if (tasks := _slurm_tasks()) > 1:
        return tasks
    if has_joined():
        world = sys.modules["torch.distributed"].get_world_size()
    else:
        world = _count("WORLD_SIZE") if {"LOCAL_RANK", "RANK"} & os.environ.keys() else 1
    world = max(1, world // (_count("SLURM_STEP_NUM_NODES") or 1))
    if world == 1 or os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return world
    # The job may span hosts, and nothing says how: assume a rank for each device.
    torch = sys.modules.get("torch")
    devices = torch.cuda.device_count() if torch else 0
    sees_only_its_own = devices == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
    return min(world, _USUAL_RANKS_ON_HOST if sees_only_its_own or not devices else devices)


def cores_of_rank() -> int:
    """Count this rank's share of the job's cores on this host, as far as it may use them."""
    own, ranks = usable_cores(), ranks_on_host()
    if ranks == 1:
        return own
    return max(1, min(own, max(own, _within_quota(_cores_of_job())) // ranks))


def auto_workers() -> int:
    """Choose a worker count: this rank's cores, less one for the trainer if there are many."""
    cores = cores_of_rank()
    return min(cores - (cores > 4), _MOST_AUTO_WORKERS)


def _cores_of_job() -> int:
    """Count the cores of all ranks on this host, each of which may be bound to only some."""
    for size, rank in _LAUNCHERS.items():
        if _count(size):
            return _cores_of_launcher(rank)
    if (tasks := _slurm_tasks()) > 1:
        if cores := _count("SLURM_CPUS_ON_NODE") or _count("SLURM_CPUS_PER_TASK") * tasks:
            return cores
        return _cores_of_launcher("SLURM_LOCALID")
    if "NODE_RANK" in os.environ:  # Lightning, whose first rank starts the others and binds none.
        return len(allowed_cores())
    return _cores_of_launcher(None)


def _cores_of_launcher(rank_variable: str | None) -> int:
    """The launcher is the nearest ancestor that is no wrapper script of this one rank."""
    cores: set[int] = set()
    with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no affinity.
        for ancestor in psutil.Process().parents():
            cores = set(ancestor.cpu_affinity())
            if rank_variable is None or rank_variable not in ancestor.environ():
                break
    return len(cores) if cores >= allowed_cores() else os.cpu_count() or 1


def _within_quota(cores: int) -> int:
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or (
            _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        )
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def memory_limit() -> int:
    """Return the least of the host's memory and the limits of this cgroup and its ancestors."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits())])


def available_memory() -> int:
    """Return how much more can be allocated before the host or a cgroup runs out."""
    host = psutil.virtual_memory()
    available = host.available
    for folder, limit in _memory_limits():
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        if limit >= host.total or not used:
            continue
        stat = _memory_stat(folder)
        cache = sum(
            int(stat.get(f"total_{name}", stat.get(name, 0)))
            for name in ("active_file", "inactive_file")
        )
        available = min(available, limit - max(0, int(used[0]) - cache))
    return max(0, available)


def _count(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0


def _slurm_tasks() -> int:
    """Read this node's entry of a list such as "4(x2),3". Only `srun` sets it, not `sbatch`."""
    node = _count("SLURM_NODEID")
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return _count("SLURM_NTASKS_PER_NODE") if "SLURM_STEP_ID" in os.environ else 0


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _memory_stat(folder: Path) -> dict[str, str]:
    words = _words(folder / "memory.stat")
    return dict(zip(words[::2], words[1::2], strict=False))


def _memory_limits() -> list[tuple[Path, int]]:
    limits = []
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.high")
        if own := _words(folder / "memory.limit_in_bytes"):
            # Version 1 also tells the limit of ancestors that a container cannot see.
            words += [*own, _memory_stat(folder).get("hierarchical_memory_limit", "")]
        limits += [(folder, int(word)) for word in words if word.isdigit()]
    return limits


def _cgroup_folders(controller: str) -> list[Path]:
    """List this process's cgroup and its ancestors, in either version of the hierarchy."""
    groups = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    folders = []
    for line in _text(_PROC / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        mount, filesystem = (half.split() for half in line.split(" - ", 1))
        kind = filesystem[0]
        if kind in groups and (kind == "cgroup2" or controller in filesystem[-1].split(",")):
            # A container may have only its own part of the hierarchy mounted.
            inside = groups[kind].is_relative_to(mount[3])
            below = groups[kind].relative_to(mount[3]) if inside else Path()
            folders += [Path(mount[4], part) for part in (below, *below.parents)]
    return folders
