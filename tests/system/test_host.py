import os
import subprocess
import sys
import types

import psutil
import pytest
import torch

from stoker._system import host
from stoker._util.sizes import format_bytes, parse_bytes

GB = 10**9


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "OMPI", "MPI_", "MASTER_")) or name.endswith(("RANK", "SIZE")):
            monkeypatch.delenv(name)


def fake_cgroup(monkeypatch, folder, group, mount, files):
    (folder / "cgroup").write_text(group + "\n")
    (folder / "mountinfo").write_text(f"30 25 0:26 {mount[0]} {folder}/fs rw - {mount[1]}\n")
    for name, text in files.items():
        (folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "fs" / name).write_text(str(text))
    monkeypatch.setattr(host, "_PROC", folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)


def test_an_ancestor_limits_a_v2_cgroup(monkeypatch, tmp_path):
    files = {
        "job/cpu.max": "250000 100000",
        "job/step/cpu.max": "max 100000",
        "job/memory.max": GB,
        "job/step/memory.max": "max",
        "job/memory.current": 900_000_000,
        "job/memory.stat": "anon 1\nactive_file 100000000\ninactive_file 200000000\n",
    }
    fake_cgroup(monkeypatch, tmp_path, "0::/job/step", ("/", "cgroup2 cgroup2 rw"), files)
    assert host.usable_cores() == 3
    assert host.memory_limit() == GB
    assert host.available_memory() == 400_000_000


def test_a_container_sees_only_its_own_v1_cgroup(monkeypatch, tmp_path):
    files = {"cpu.cfs_quota_us": 400000, "cpu.cfs_period_us": 100000, "memory.limit_in_bytes": GB}
    mount = ("/docker/abc", "cgroup cgroup rw,cpu,memory")
    fake_cgroup(monkeypatch, tmp_path, "3:cpu,memory:/docker/abc", mount, files)
    assert (host.usable_cores(), host.memory_limit()) == (4, GB)


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "32"}, 4),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2"}, 3),
        ({"SLURM_NTASKS_PER_NODE": "8"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, 6),
        ({"LOCAL_WORLD_SIZE": "many"}, 1),
    ],
)
def test_ranks_share_the_cores(monkeypatch, variables, ranks):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(host, "usable_cores", lambda: 4)
    assert host.ranks_on_host() == ranks
    assert host.auto_workers() == max(1, 4 // ranks)


def test_a_v1_limit_on_an_ancestor_that_is_not_mounted(monkeypatch, tmp_path):
    files = {
        "memory.limit_in_bytes": 9223372036854771712,
        "memory.usage_in_bytes": 250_000_000,
        "memory.stat": f"cache 0\nhierarchical_memory_limit {GB}\n",
    }
    mount = ("/ecs/task/container", "cgroup cgroup rw,memory")
    fake_cgroup(monkeypatch, tmp_path, "4:memory:/ecs/task/container", mount, files)
    assert (host.memory_limit(), host.available_memory()) == (GB, 750_000_000)


def ancestor(cores, **variables):
    return types.SimpleNamespace(cpu_affinity=lambda: range(cores), environ=lambda: variables)


TORCHRUN = {"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "0"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_STEP_ID": "0"}
LIGHTNING = {"NODE_RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}
TCP = {"RANK": "0", "WORLD_SIZE": "32"}
# The rank's variables and cores, its ancestors, the GPUs that it sees, and the right count.
JOBS = {
    "torchrun": (TORCHRUN, 96, [ancestor(96)], 8, 11),
    "bound to own cores": (TORCHRUN, 12, [ancestor(96)], 8, 11),
    "bound to a socket": (TORCHRUN, 48, [ancestor(96)], 8, 11),
    "bound in a wrapper": (TORCHRUN, 12, [ancestor(12, **TORCHRUN), ancestor(96)], 8, 11),
    "whole job under taskset": (TORCHRUN, 24, [ancestor(24), ancestor(96)], 8, 3),
    "srun, bound": (SRUN | {"SLURM_CPUS_ON_NODE": "96"}, 12, [], 1, 11),
    "srun, unbound": (SRUN | {"SLURM_CPUS_ON_NODE": "24"}, 24, [ancestor(96)], 8, 3),
    "srun, odd threads": (SRUN | {"SLURM_CPUS_PER_TASK": "7"}, 8, [], 1, 6),
    "torchrun in srun": (TORCHRUN | {"SLURM_CPUS_PER_TASK": "48"}, 48, [ancestor(48)], 8, 5),
    "Lightning's first rank": (LIGHTNING, 24, [ancestor(96)], 8, 3),
    "Lightning's other ranks": (LIGHTNING, 24, [ancestor(24), ancestor(96)], 8, 3),
    "tcp:// on hosts of eight": (TCP, 96, [ancestor(96)], 8, 11),
    "tcp:// on hosts of four": (TCP, 48, [ancestor(48)], 4, 11),
    "tcp://, own GPU only": (TCP | {"CUDA_VISIBLE_DEVICES": "3"}, 96, [ancestor(96)], 1, 11),
    "alone": ({}, 96, [ancestor(96)], 8, 16),
}


@pytest.mark.parametrize("job", JOBS)
def test_auto_workers_on_a_host_of_96_cores(monkeypatch, tmp_path, job):
    variables, own, ancestors, devices, workers = JOBS[job]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(own)), raising=False)
    monkeypatch.setattr(psutil.Process, "parents", lambda _: ancestors)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    assert host.auto_workers() == workers


def test_bound_ranks_still_share_a_quota(monkeypatch, tmp_path):
    files = {"cpu.max": "1600000 100000"}
    fake_cgroup(monkeypatch, tmp_path, "0::/", ("/", "cgroup2 cgroup2 rw"), files)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    monkeypatch.setattr(psutil.Process, "parents", lambda _: [ancestor(96)])
    assert host.auto_workers() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="binds a process")
def test_the_launcher_is_found_behind_a_ranks_wrapper():
    cores = os.sched_getaffinity(0)
    program = "from stoker._system import host; print(host._cores_of_job())"
    wrapper = ["taskset", "-c", str(min(cores)), "sh", "-c", '"$0" -c "$1"; true']
    printed = subprocess.check_output(
        [*wrapper, sys.executable, program], env=os.environ | TORCHRUN
    )
    assert int(printed) == len(cores)


def test_sizes_are_read_and_written():
    sizes = [parse_bytes(size) for size in (7, 2e9, "2GB", " 512 MiB", "1.5g", "10")]
    assert sizes == [7, 2 * GB, 2 * GB, 512 << 20, 1_500_000_000, 10]
    assert [format_bytes(n) for n in (12, 999_999, 35e6)] == ["12 B", "1.0 MB", "35 MB"]


@pytest.mark.parametrize("size", ["", "GB", "2 apples", "-1GB", 0, -5, float("nan"), None, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(TypeError if size is None or size is True else ValueError, match="size"):
        parse_bytes(size)
