"""The benchmark command, at its smallest."""

import json
from pathlib import Path

import pytest
from loader_kit import python

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_the_benchmark_runs(tmp_path):
    pytest.importorskip("PIL")
    arguments = ["text", "--rounds", 1, "--only", "stoker-2", "limit", "--json", tmp_path / "out"]
    python(BENCHMARKS / "loader.py", *arguments)
    (run,) = json.loads((tmp_path / "out").read_text())["jobs"]["text"]["runs"]["stoker-2"]
    assert min(run["rate"], run["first_batch_1"], run["first_batch_2"], run["extra_mb"]) > 0
