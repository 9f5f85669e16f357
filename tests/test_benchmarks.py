"""The benchmark command, at its smallest."""

import importlib
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from loader_kit import python

import stoker

ROOT = Path(__file__).parents[1]
pytest.importorskip("PIL")


@pytest.fixture
def command(monkeypatch):
    """Runs `python -m benchmarks` in this process."""
    monkeypatch.syspath_prepend(ROOT)
    for name in ("PYTHONPATH", "GLOO_SOCKET_IFNAME"):  # So that they are put back.
        monkeypatch.setenv(name, "")

    def command(*arguments):
        monkeypatch.setattr("sys.argv", ["benchmarks", *map(str, arguments)])
        return importlib.import_module("benchmarks.__main__").main()

    return command


@pytest.mark.slow
def test_the_loader_races_another_checkout(tmp_path):
    other = shutil.copytree(Path(stoker.__file__).parent, tmp_path / "src" / "stoker")
    with (other / "__init__.py").open("a") as file:
        print(f"with open({str(tmp_path / 'imports')!r}, 'a') as _f: _f.write('x')", file=file)
    python(
        *("-m", "benchmarks", "loader", "text", "--rounds", 1, "--first-epoch", 0),
        *("--only", "stoker-2", "limit", "--baseline", other.parent, "--json", tmp_path / "out"),
        cwd=ROOT,
    )
    runs = json.loads((tmp_path / "out").read_text())["results"]["text"]
    for (run,) in (runs["stoker-2"], runs["baseline-2"]):
        assert min(run["rate"], run["first_batch_1"], run["first_batch_2"]) > 0
        assert "extra_mb" in run
    assert runs["limit"][0]["rate"] > 0
    assert (tmp_path / "imports").read_text() == "x"


def test_the_chart_compares_with_the_best_of_stock(command, tmp_path, capsys):
    rates = {"stoker-2": 900, "stock-2": 300, "stock-4": 450, "simd-2": 675, "limit": 999}
    runs = {name: [{"rate": rate}] for name, rate in rates.items()} | {"dali-2": [{"failed": "x"}]}
    (tmp_path / "in").write_text(json.dumps({"results": {"imagenet": runs}}))
    command("chart", tmp_path / "in", "--jobs", "imagenet")
    texts = [shape.text for shape in ElementTree.fromstring(capsys.readouterr().out) if shape.text]
    assert texts[2:] == [
        "imagenet",
        "stoker",
        "900 (2.0x)",
        "torch",
        "450",
        "Pillow-SIMD",
        "675 (1.5x)",
    ]


def test_every_command_has_its_help(command, capsys):
    pytest.importorskip("ray.data")
    for name in importlib.import_module("benchmarks.__main__").COMMANDS:
        with pytest.raises(SystemExit, match="0"):
            command(name, "--help")
        assert f"python -m benchmarks {name}" in capsys.readouterr().out
