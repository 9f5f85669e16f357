"""`stoker demo` and the benchmark commands, at their smallest."""

import json
import re
from pathlib import Path

import pytest
from loader_kit import python

import stoker
from stoker._cli import main

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SMALL = ["demo", "--images", "40", "--seconds", "1", "--workers", "1"]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    pytest.importorskip("PIL")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path


def test_the_demo_prints_a_table_and_cleans_up(scratch, capsys):
    assert main(SMALL) == 0
    table = re.findall(r"(torch|stoker) +\d +[\d,]+ +[\d.]+ s +[\d.]+x", capsys.readouterr().out)
    assert table == ["torch", "stoker"] * 2
    assert not list(scratch.glob("stoker-demo-*"))


def test_the_demo_fails_if_the_batches_differ(scratch, capsys, monkeypatch):
    class Wrong(stoker.DataLoader):
        def __iter__(self):
            return ([images + 1, labels] for images, labels in super().__iter__())

    monkeypatch.setattr(stoker, "DataLoader", Wrong)
    assert main(SMALL) == 1
    assert "differs" in capsys.readouterr().err
    assert not list(scratch.glob("stoker-demo-*"))


def test_the_demo_refuses_a_bad_size(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--images", "0"])
    assert "--images must be" in capsys.readouterr().err


def test_the_benchmark_runs(tmp_path):
    pytest.importorskip("PIL")
    arguments = ["text", "--rounds", 1, "--only", "stoker-2", "limit", "--json", tmp_path / "out"]
    python(BENCHMARKS / "loader.py", *arguments)
    (run,) = json.loads((tmp_path / "out").read_text())["jobs"]["text"]["runs"]["stoker-2"]
    assert min(run["rate"], run["first_batch_1"], run["first_batch_2"], run["extra_mb"]) > 0
