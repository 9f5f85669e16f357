import sys

import pytest

import stoker
from stoker._cli import main

pytest.importorskip("pyarrow")
MODULE = """
import torch

def make():
    return [{"x": torch.ones(2, 3) * n, "name": str(n)} for n in range(12)]

ready = make()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_pack_data.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("my_pack_data", None)


@pytest.mark.parametrize("source", ["my_pack_data:make", "./my_pack_data.py:ready"])
def test_pack_then_info(source, tmp_path, capsys):
    assert main(["pack", source, "out", "--workers", "0"]) == 0
    assert "12/12" in capsys.readouterr().err
    assert stoker.Packed("out")[11]["name"] == "11"
    assert main(["info", "out"]) == 0
    report = capsys.readouterr().out
    assert all(text in report for text in ("12 samples", "tensor float32 [2, 3]", "verified"))

    shard = tmp_path / "out" / "shard-00000.arrow"
    shard.write_bytes(shard.read_bytes().replace(b"1011", b"1012"))
    assert main(["info", "out"]) == 1
    assert f"{shard} is corrupt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pack", "my_pack_data", "out"], "MODULE:FACTORY"),
        (["pack", "absent.module:make", "out"], "no module 'absent.module'"),
        (["pack", "absent.py:make", "out"], "absent.py does not exist"),
        (["pack", "my_pack_data:other", "out"], "has no 'other'"),
        (["pack", "os:getpid", "out"], "int is neither"),
        (["info", "out"], "no pack at"),
        (["info", "nosuchscheme://out"], "nosuchscheme"),
    ],
)
def test_mistakes_are_named(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
