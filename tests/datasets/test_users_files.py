"""Nothing is deleted or replaced unless stoker wrote it, and others' caches are not trusted."""

import errno
import os
import pickle
import sys

import pytest
from sample_kit import Logged

import stoker
from stoker._datasets.caches.location import FILE_NAME
from stoker._datasets.packs import draft, publishing

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")
NAMES = ["shard-000000.tar", "shard-00000.arrow", "journal-2024", "writing", "progress.json"]


class Meddling(Logged):
    """Calls `meddle` when it has almost been read."""

    def meddle(self):
        pass

    def sample(self, index):
        if index == 38:
            self.meddle()
        return super().sample(index)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "SHARD_BYTES", 2000)
    return Meddling(tmp_path / "log")


def stop(*_):
    raise OSError(errno.EIO, "stopped")


def leave_a_draft(source, path):
    source.meddle = stop
    with pytest.raises(OSError, match="stopped"):
        stoker.pack(source, path, num_workers=0)
    del source.meddle


def mine(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    return path


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folder", ["pack", "pack.partial", "pack/.partial"])
def test_a_file_with_a_name_like_packs_own_is_refused(source, tmp_path, folder, name):
    (tmp_path / folder).mkdir(parents=True)
    file = mine(tmp_path / folder / name)
    with pytest.raises(stoker.StokerError, match=r"not a pack|something else"):
        stoker.pack(source, tmp_path / "pack", num_workers=0)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("name", NAMES)
def test_a_draft_gives_no_claim_to_files_at_the_path(source, tmp_path, name):
    leave_a_draft(source, tmp_path / "pack")
    file = mine(tmp_path / "pack" / name)
    with pytest.raises(stoker.StokerError, match=f"not a pack .it holds '{name}'"):
        stoker.pack(source, tmp_path / "pack", num_workers=0)
    assert file.read_text() == "mine"


@pytest.mark.parametrize("name", ["shard-1.tar", ".partial/notes", ".partial.lock"])
def test_a_file_that_appears_meanwhile_is_kept(source, tmp_path, name):
    (tmp_path / "pack").mkdir()
    source.meddle = lambda: mine(tmp_path / "pack" / name)
    packed = stoker.pack(source, tmp_path / "pack", num_workers=0)
    assert (tmp_path / "pack" / name).read_text() == "mine"
    source.check(packed)


@pytest.mark.parametrize("name", ["shard-00000.arrow", "manifest.json"])
def test_a_name_that_is_taken_meanwhile_is_not_replaced(source, tmp_path, name):
    source.meddle = lambda: mine(tmp_path / "pack" / name)
    with pytest.raises(stoker.StokerError, match=name):
        stoker.pack(source, tmp_path / "pack", num_workers=0)
    assert (tmp_path / "pack" / name).read_text() == "mine"


@pytest.mark.parametrize("can_link", [True, False])
def test_a_move_that_was_stopped_is_finished(source, tmp_path, monkeypatch, can_link):
    path, place = tmp_path / "pack", publishing._link_or_copy
    path.mkdir()
    if not can_link:
        monkeypatch.setattr(os, "link", stop)

    def place_and_stop(shard, target):
        place(shard, target)
        if not can_link:
            os.truncate(target, 100)
        stop()

    with monkeypatch.context() as patch, pytest.raises(stoker.StokerError, match="stopped"):
        patch.setattr(publishing, "_link_or_copy", place_and_stop)
        stoker.pack(source, path, num_workers=0)
    source.check(stoker.pack(source, path, num_workers=0))
    assert {file.suffix for file in path.iterdir()} == {".arrow", ".json", ".jsonl"}


def test_a_file_with_the_caches_name_is_set_aside(source, tmp_path):
    mine(tmp_path / "cache" / FILE_NAME)
    with pytest.warns(stoker.StokerWarning, match="is no cache. It is kept as") as caught:
        source.check(stoker.cached(source, tmp_path / "cache"))
    with open(str(caught[0].message).rpartition("kept as ")[2].rstrip(".")) as kept:
        assert kept.read() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="modes and owners are POSIX's")
@pytest.mark.parametrize("opening", ["file", "folder", "owner", "group"])
def test_a_cache_that_others_can_write_is_not_used(source, tmp_path, opening):
    file = tmp_path / "cache" / FILE_NAME
    source.check(dataset := stoker.cached(source, file.parent))
    sent = pickle.dumps(dataset)
    file.parent.chmod(0o1777)
    file.chmod(0o644)
    stoker.cached(source, file.parent)
    if opening in ("file", "folder"):
        (file if opening == "file" else file.parent).chmod(0o777)
    elif os.geteuid():
        pytest.skip("only root can give a file away")
    elif opening == "owner":
        os.chown(file, 12345, -1)
    else:
        file.chmod(0o664)
        os.chown(file, -1, 0)
        stoker.cached(source, file.parent)  # The group of that name has no other member.
        file.chmod(0o664)
        os.chown(file, -1, 12345)
    for opened in (lambda: stoker.cached(source, file.parent), lambda: pickle.loads(sent)):
        with pytest.warns(stoker.StokerWarning, match="can write to .*cache.*run code as you"):
            dataset = opened()
        source.reads()
        source.check(dataset)
        assert source.reads() == list(range(len(source)))


@pytest.mark.skipif(sys.platform == "win32", reason="modes are POSIX's")
@pytest.mark.parametrize("kind", ["cached", "cache_path"])
def test_a_cache_is_private_whatever_the_umask(source, tmp_path, kind):
    def fill():
        if kind == "cached":
            return source.check(stoker.cached(source, folder))
        list(stoker.DataLoader(source, cache_path=folder))

    folder, umask = tmp_path / "cache", os.umask(0)
    try:
        fill()
    finally:
        os.umask(umask)
    assert [path for path in (folder, *folder.iterdir()) if path.stat().st_mode & 0o077] == []
    [store] = folder.glob("*.stoker-cache")
    store.chmod(0o644)
    fill()
    assert store.stat().st_mode & 0o777 == 0o600
