"""`stoker demo`, at its smallest."""

import random
import re
import sys

import pytest
import torch
from speedups_kit import encoded, picture, write_folder

import stoker
from stoker._cli import main

pytest.importorskip("torchvision")
SMALL = ["--images", "12", "--seconds", "1", "--workers", "1"]
ROW = r"(torch|stoker) +\d +[\d,.]+ +[\d.]+ s +[\d.]+x"


@pytest.fixture
def demo(tmp_path_factory, monkeypatch, capsys):
    """Runs it, and returns its status and its words on one line."""
    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    def run(*arguments):
        status = main(["demo", *SMALL, *map(str, arguments)])
        assert not list(scratch.glob("stoker-demo-*"))
        return status, " ".join("".join(capsys.readouterr()).split())

    return run


def test_made_up_pictures_take_the_native_paths(demo):
    status, said = demo()
    assert (status, re.findall(ROW, said)) == (0, ["torch", "stoker"])
    assert "jpeg (100%)" in said and "resize (100%)" in said and "Left" not in said
    assert f"identical: given the same random draws, all {12 * 3 * 224 * 224:,} values" in said


def test_a_folder_as_people_have_them(demo, tmp_path):
    rng = random.Random(0)
    write_folder(tmp_path / "train", 3)
    for name, mode in (("a.png", "RGBA"), ("b.BMP", "P"), ("c.webp", "RGB"), ("d.jpg", "CMYK")):
        picture(rng, 40, 30, mode).save(tmp_path / name)
    (tmp_path / "cut.jpg").write_bytes(encoded(picture(rng, 99, 99))[:-900])
    for name in ("empty.png", "._a.png", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.jpg").symlink_to(tmp_path / "nowhere")
    before = sorted(tmp_path.glob("*"))
    status, said = demo(tmp_path)
    assert (status, re.findall(ROW, said)) == (0, ["torch", "stoker"])
    assert "7 of the 9 pictures" in said and f"all {7 * 3 * 224 * 224:,} values" in said
    assert re.search(r"cut\.jpg: OSError: image file is truncated.*empty\.png: Unident", said)
    assert "image of mode CMYK" in said and sorted(tmp_path.glob("*")) == before


def test_it_says_when_no_native_path_was_taken(demo, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_SPEEDUPS", "0")
    status, said = demo(write_folder(tmp_path, 13))
    assert status == 0 and "12 of the 13" in said and "Native paths taken: none." in said


def test_one_wrong_bit_fails_it(demo, monkeypatch):
    class Wrong(stoker.DataLoader):
        def __iter__(self):
            for images, labels in super().__iter__():
                images.view(torch.int32)[-1, -1, -1, -1] ^= 1
                yield images, labels

    monkeypatch.setattr(stoker, "DataLoader", Wrong)
    status, said = demo()
    assert status == 1 and "batch 0 differs" in said and "identical" not in said


def test_folders_that_it_cannot_use(demo, tmp_path):
    def complaint(folder):
        status, said = demo(folder)
        assert status == 1
        return said

    assert "missing does not exist" in complaint(tmp_path / "missing")
    assert "there are no pictures" in complaint(tmp_path)
    (tmp_path / "text.jpg").write_text("no picture")
    assert "text.jpg is not a folder" in complaint(tmp_path / "text.jpg")
    assert re.search("can read no picture.*text.jpg gives Unidentified", complaint(tmp_path))


@pytest.mark.parametrize("module", ["PIL", "torchvision"])
def test_it_names_the_missing_extra(demo, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    status, said = demo()
    assert status == 1 and "[demo] extra" in said


def test_it_refuses_a_bad_size(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--images", "0"])
    assert "--images must be" in capsys.readouterr().err
