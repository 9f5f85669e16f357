"""Lost actors and nodes cost no sample, and what cannot work says why."""

import ctypes
import importlib
import os
import re
import resource
import shutil
import sys
import time
import types

import pytest
import s3_server
import torch
from loader_kit import (
    Calls,
    Numbers,
    all_end,
    assert_same,
    flat,
    in_child,
    outcomes,
    pid,
    rows,
    wait_until,
)
from ray_kit import CPUS, Files, node_id
from torch.utils.data import IterableDataset

import stoker

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.xdist_group("ray")


def free_cpus():
    return ray.available_resources().get("CPU", 0)


@pytest.mark.slow
def test_a_sample_that_crashes_its_actor_is_named_with_its_line(load, reports, tally):
    def corrupt_decoder(index):
        if tally.add(index) == 7_654_322:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        return index

    loader = load(Calls(corrupt_decoder), sampler=range(7_654_316, 7_654_328))
    first, error, last = outcomes(loader)
    assert re.search(r"worker \(pid \d+\) is killed by signal: Segmentation fault", str(error))
    assert "sample 7654322" in str(error) and "in corrupt_decoder" in str(error)
    assert __file__ in str(error)
    assert len(reports.said("while loading sample 7654322")) == 3
    # On a crowded node the inquest may come too late to count a death against the sample.
    assert 3 <= tally.numbers().count(7_654_322) == loader.stats().restarts
    assert flat([first, last]) == [*range(7_654_316, 7_654_320), *range(7_654_324, 7_654_328)]


@pytest.mark.slow
def test_an_actor_whose_greeting_is_lost_loads_nothing(load, tally):
    """The calls of such a start are made again, and a crash in them would go uncounted."""

    @ray.remote(num_cpus=0, max_retries=0)
    def lost():
        raise ConnectionError("the actor is being restarted")

    registry = importlib.import_module("stoker._backends.ray.actor_registry").current()
    (actor,) = registry.hire(id(tally), 1, threaded=False)
    registry.give_back({actor: None})
    registry.leave(id(tally))
    actor.handle.hello = types.SimpleNamespace(remote=lost.remote)
    assert flat(load(Calls(tally.add, 8), num_workers=1)) == list(range(8))
    assert tally.numbers() == list(range(8))
    assert not isinstance(actor.handle.hello, types.SimpleNamespace)


@pytest.mark.slow
def test_what_an_epoch_leaves_in_globals_does_not_pile_up(load, reports):
    def leak(_):
        vars(sys).setdefault("hoard", []).append(torch.ones(600 << 20, dtype=torch.uint8))
        return pid()

    (leaky,) = flat(load(Calls(leak, 1), num_workers=1))
    assert leaky not in flat(load(Calls(pid), num_workers=CPUS))
    assert reports.said("recycled") and all_end([leaky])


@pytest.fixture
def hidden_folder(tmp_path):
    """Files by a path that leads to them in this process only, as if on the trainer's own disk."""
    for index in range(8):
        (tmp_path / str(index)).write_text(str(index))
    opened = os.open(tmp_path, os.O_RDONLY)
    descriptor = os.dup2(opened, 900)
    os.close(opened)
    yield f"/proc/self/fd/{descriptor}"
    os.close(descriptor)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.slow
def test_a_path_that_a_node_cannot_see(load, reports, hidden_folder, on_error):
    loader = load(Files(hidden_folder), on_error=on_error)
    with pytest.raises(stoker.StokerError, match=rf"Ray node \w+ .* cannot see {hidden_folder}/0"):
        list(loader)
    assert loader.stats().skipped == []
    assert hidden_folder in reports.one_warning(r"cannot see .*Files\.folder")


def test_a_stream_that_would_be_silently_empty_warns(load, reports, hidden_folder):
    class Listing(IterableDataset):
        def __init__(self):
            self.root = hidden_folder

        def __iter__(self):
            return (name for _, _, names in os.walk(self.root) for name in names)

    assert list(load(Listing(), num_workers=1)) == []
    assert reports.one_warning(r"cannot see .*Listing\.root")


def test_a_pack_that_a_node_cannot_see(load, tmp_path):
    pytest.importorskip("pyarrow")
    packed = stoker.pack(Numbers(), tmp_path / "pack", num_workers=0)
    assert rows(load(packed)) == list(range(32))
    shutil.rmtree(tmp_path / "pack")
    with pytest.raises(stoker.StokerError, match=rf"node \w+ .* cannot see {tmp_path}/pack"):
        list(load(packed, on_error="skip"))


def test_a_file_that_is_missing_everywhere_is_an_ordinary_error(load, reports, tmp_path):
    for index in (0, 1, 2, 4, 5, 6, 7):
        (tmp_path / str(index)).write_text(str(index))
    with pytest.raises(FileNotFoundError, match="sample 3"):
        list(load(Files(tmp_path)))
    assert flat(load(Files(tmp_path), on_error="skip")) == [0, 1, 2, 4, 5, 6, 7]
    assert not reports.said("cannot see")


def test_a_module_that_a_node_lacks(load, monkeypatch):
    module = type(sys)("only_on_the_trainer")
    exec("def sample(index): return index", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(stoker.StokerError, match=r"(?s)on Ray node.*working_dir.*only_on_the_tr"):
        list(load(Calls(module.sample)))


@pytest.mark.slow
def test_a_pack_on_s3_is_read_from_every_node(load, monkeypatch, tmp_path):
    pytest.importorskip("s3fs")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    with s3_server.seaweedfs() as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3_server.HOST}:{port}")
        url = f"s3://{s3_server.BUCKET}/numbers"
        stoker.pack(Numbers(), url, num_workers=0)
        packed = stoker.Packed(url, transform=lambda sample: (sample, node_id()))
        batches = list(load(packed, num_workers=CPUS))
    assert rows(batch[0] for batch in batches) == list(range(32))
    assert len({batch[1][0] for batch in batches}) == 2


def test_ray_not_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(stoker.StokerError, match="pip install ray"):
        iter(stoker.DataLoader(Numbers(), num_workers=1, backend="ray"))


def test_a_forked_rank_cannot_use_its_parents_connection(load):
    def rank():
        with pytest.raises(stoker.StokerError, match="forked"):
            iter(load(Numbers()))

    in_child(rank)


def test_a_cluster_that_is_too_small(load):
    with pytest.raises(
        stoker.StokerError, match=f"num_workers=64 needs 64 CPUs, and it has {CPUS}"
    ):
        iter(load(Numbers(), num_workers=64))
    assert rows(load(Numbers())) == list(range(32))


def test_a_wait_that_is_no_number(load, monkeypatch):
    monkeypatch.setenv("STOKER_RAY_WAIT_SECONDS", "soon")
    with pytest.raises(stoker.StokerError, match="STOKER_RAY_WAIT_SECONDS is 'soon'"):
        iter(load(Numbers()))


def test_validation_in_mid_epoch_shares_the_cpus_of_the_training_loader(load):
    training = iter(load(Numbers(64), num_workers=CPUS))
    first = next(training)
    assert rows(load(Numbers(8), num_workers=1)) == list(range(8))
    assert rows([first, *training]) == list(range(64))


@pytest.mark.slow
def test_a_lost_node_costs_no_sample(cluster, load, reports):
    """The cluster is full, so the actors that it loses have to share the CPUs that are left."""

    def sample(index):
        time.sleep(0.002)
        return torch.rand(20_000), index

    def place(index):
        return *sample(index), node_id()

    torch.manual_seed(0)
    expected = list(load(Calls(sample, 400), shuffle=True, backend="local"))
    torch.manual_seed(0)
    loader = load(Calls(place, 400), shuffle=True, num_workers=CPUS, stateless=True)
    batches = []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 10:
            cluster.kill_node(lost := batch[2][0])
    assert_same([batch[:2] for batch in batches], expected)
    assert loader.stats().restarts >= 2 and reports.warnings("no CPU left")
    assert lost not in {batch[2][0] for batch in batches[-CPUS:]}
    cluster.add_node()


def test_close_gives_the_cpus_back_and_a_busy_cluster_is_an_error(idle_cluster, load, monkeypatch):
    assert wait_until(lambda: free_cpus() == CPUS)
    others = ray.util.placement_group([{"CPU": 1}] * CPUS)
    try:
        assert others.wait(60) and wait_until(lambda: not free_cpus())
        monkeypatch.setenv("STOKER_RAY_WAIT_SECONDS", "1")
        with pytest.raises(stoker.StokerError, match=f"all of its {CPUS} CPUs are taken"):
            list(load(Numbers()))
    finally:
        ray.util.remove_placement_group(others)
    assert wait_until(lambda: free_cpus() == CPUS)
