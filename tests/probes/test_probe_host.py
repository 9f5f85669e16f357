import os

import pytest

from stoker._probes import host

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


def test_sizes_are_read_and_written():
    sizes = [host.parse_bytes(size) for size in (7, 2e9, "2GB", " 512 MiB", "1.5g", "10")]
    assert sizes == [7, 2 * GB, 2 * GB, 512 << 20, 1_500_000_000, 10]
    assert [host.format_bytes(n) for n in (12, 999_999, 35e6)] == ["12 B", "1.0 MB", "35 MB"]


@pytest.mark.parametrize("size", ["", "GB", "2 apples", "-1GB", 0, -5, float("nan"), None, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(TypeError if size is None or size is True else ValueError, match="size"):
        host.parse_bytes(size)
