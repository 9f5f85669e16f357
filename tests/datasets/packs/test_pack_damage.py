"""Whatever happens to a pack's files, a read gives the right sample or names the file."""

import json
import os
import random
import shutil

import pytest
import torch
from sample_kit import assert_same, in_child, picture

import stoker
from stoker._datasets.packs import manifest
from stoker._datasets.packs.shard import Shard

pytest.importorskip("pyarrow")
SHARD = "shard-00000.arrow"
SAMPLES = [
    {
        "text": f"n° {n}",
        "fixed": (torch.full((3,), n, dtype=torch.bfloat16), n, n > 2),
        "ragged": torch.ones(n, 2) if n != 1 else None,
        "ids": list(range(n)),
        "mixed": [{"x": torch.ones(2)}] * n if n % 2 else picture(random.Random(n), "P"),
    }
    for n in range(6)
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("packs") / "original"
    stoker.pack(iter(SAMPLES), path)
    return path


@pytest.fixture
def path(original, tmp_path):
    return shutil.copytree(original, tmp_path / "pack")


def replace(file, data):
    file.unlink()  # An earlier round may still map the old one.
    file.write_bytes(data)


def mutate(rng, data):
    at = rng.randrange(len(data))
    if rng.random() < 0.2:
        return data[:at]
    return data[:at] + bytes([data[at] ^ rng.randrange(1, 256)]) + data[at + 1 :]


def reseal(path, document):
    body = {key: value for key, value in document.items() if key != "checksum"}
    replace(path / manifest.NAME, manifest.seal(body))


@pytest.mark.parametrize("name", [SHARD, manifest.NAME])
def test_any_damaged_byte_is_noticed(path, name):
    rng, data = random.Random(0), (path / name).read_bytes()
    for _ in range(200):
        replace(path / name, mutate(rng, data))
        try:
            samples = list(stoker.Packed(path))
        except stoker.StokerError as error:
            assert str(path / name) in str(error)
        else:  # One kind of white space has become another.
            assert name == manifest.NAME
            assert_same(samples, SAMPLES)


@pytest.mark.parametrize("by_batch", [False, True])
def test_damage_deep_in_a_shard_spoils_only_its_rows(tmp_path, by_batch):
    rows = [(torch.full((1 << 16,), float(n)), bytes([n]) * (1 << 18)) for n in range(24)]
    stoker.pack(iter(rows), tmp_path / "pack")
    file = tmp_path / "pack" / SHARD
    data = bytearray(file.read_bytes())
    data[data.index(rows[10][0].numpy().tobytes()) + 5] ^= 1
    data[data.index(rows[17][1]) + 5] ^= 1
    replace(file, data)
    packed = stoker.Packed(tmp_path / "pack")
    read = (lambda index: packed._stoker_batch([0, index])) if by_batch else packed.__getitem__
    read(1)
    for index in (10, 17, 10):
        with pytest.raises(stoker.StokerError, match=f"{SHARD} is corrupt"):
            read(index)


def test_a_shard_that_is_replaced_after_its_check_is_checked_again(path):
    packed = stoker.Packed(path)
    packed[0]
    replace(path / SHARD, (path / SHARD).read_bytes().replace(b"n\xc2\xb0 3", b"n\xc2\xb0 9"))
    packed._shard_set = None  # as in a new worker
    with pytest.raises(stoker.StokerError, match="corrupt"):
        packed[3]


def test_missing_and_newer_files_are_named(path):
    (path / SHARD).unlink()
    with pytest.raises(stoker.StokerError, match=SHARD):
        stoker.Packed(path)
    document = json.loads((path / manifest.NAME).read_text())
    (path / manifest.NAME).write_text(json.dumps({**document, "version": 3}))
    with pytest.raises(stoker.StokerError, match=r"manifest\.json has format version 3, newer"):
        stoker.Packed(path)
    with pytest.raises(stoker.StokerError, match=r"no pack at .*nowhere"):
        stoker.Packed(path / "nowhere")


def test_a_manifest_saved_by_an_editor_is_still_read(path):
    document = json.loads((path / manifest.NAME).read_text())
    text = json.dumps(document, indent=4, sort_keys=True).replace("\n", "\r\n")
    (path / manifest.NAME).write_bytes(text.encode("utf-8-sig"))
    assert_same(list(stoker.Packed(path)), SAMPLES)


def read_or_refuse(path):
    try:
        return len(list(stoker.Packed(path)))
    except stoker.StokerError as error:
        assert str(path) in str(error)
        return 0


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_fuzzed_manifests_with_right_checksums(path):
    rng, text = random.Random(0), (path / manifest.NAME).read_text()
    junk = [
        None,
        -1,
        0,
        1,
        2**70,
        1.5,
        True,
        "",
        "x",
        "../log",
        "O",
        "qint8",
        "load",
        "i4,(",
        [],
        {},
    ]
    junk += [[2**40], ["a"], {"kind": "any"}, "tensor", "ndarray", "namedtuple", "int", "numbers"]
    outcomes = set()
    for _ in range(800):
        document = json.loads(text)
        for _ in range(rng.randint(1, 2)):
            node, key = rng.choice(list(places(document)))
            node.pop(key) if rng.random() < 0.2 else node.__setitem__(key, rng.choice(junk))
        reseal(path, document)
        outcomes.add(read_or_refuse(path))
    assert outcomes == {0, 6}


def test_fuzzed_shards_with_right_checksums(path):
    rng, data = random.Random(0), (path / SHARD).read_bytes()
    document = json.loads((path / manifest.NAME).read_text())
    outcomes = set()
    for _ in range(800):
        damaged = mutate(rng, data) or b"x"
        replace(path / SHARD, damaged)
        document["shards"][0].update(bytes=len(damaged), checksums=manifest.checksum(damaged))
        reseal(path, document)
        outcomes.add(read_or_refuse(path))
    assert outcomes == {0, 6}


@pytest.fixture
def large(tmp_path):
    """A pack that this process has mapped and checked, and its shard."""
    packed = stoker.pack((torch.full((4096,), n) for n in range(16)), tmp_path / "large")
    assert [sample[0] for sample in packed] == list(range(16))
    return packed, tmp_path / "large" / SHARD


@pytest.mark.parametrize("collate", [None, list])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loader_class", [stoker.DataLoader, torch.utils.data.DataLoader])
def test_a_shard_that_is_cut_while_open_is_named(large, loader_class, workers, collate):
    def read():
        options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": collate}
        loader = loader_class(large[0], 4, **options)
        assert len(list(loader)) == 4
        os.truncate(large[1], 5000)
        with pytest.raises(stoker.StokerError, match=f"{SHARD} is truncated"):
            list(loader)

    assert in_child(read) == 0


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_shard_that_is_cut_during_a_read_is_named_by_the_next_worker(large, monkeypatch):
    def cut_too_late(shard):
        os.truncate(shard.path, 5000)
        return False

    monkeypatch.setattr(Shard, "has_changed", cut_too_late)
    loader = stoker.DataLoader(large[0], 4, num_workers=1, multiprocessing_context="fork")
    with loader, pytest.raises(stoker.StokerError, match=f"{SHARD} is truncated"):
        list(loader)
    assert loader.stats().restarts == 1


def test_a_shard_that_is_written_over_while_open_is_checked_again(large):
    packed, file = large
    with file.open("r+b") as shard:
        shard.seek(100_000)
        shard.write(b"?")
    os.utime(file, (1, 1))  # Or the write might fall within one tick of the file system's clock.
    with pytest.raises(stoker.StokerError, match=f"{SHARD} is corrupt"):
        packed[3]


def test_a_pack_that_is_removed_while_open_stays_readable(large):
    shutil.rmtree(large[1].parent)
    assert large[0][15][0] == 15
