import json
import re
import sys
from importlib.util import find_spec

import pytest
from integration_kit import ROOT, STOKER_RUN, python

EXAMPLES = ROOT / "examples"


def run(name, folder):
    done = python(EXAMPLES / name, cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "StokerWarning" not in done.stderr, done.stderr
    assert not list(folder.iterdir())
    return done.stdout


def last_loss(output):
    return float(re.findall(r"loss ([\d.]+)", output)[-1])


@pytest.mark.slow
def test_documents_in_lightning(tmp_path):
    if find_spec("lightning") is None:
        pytest.skip("needs lightning")
    output = run("documents_in_lightning.py", tmp_path)
    assert "672 pages from 21 datasets" in output
    assert last_loss(output) < 0.2


@pytest.mark.slow
def test_language_model(tmp_path):
    output = run("language_model.py", tmp_path)
    before, after = map(int, re.findall(r"(\d+) blocks", output))
    assert before == 1280 and 3190 <= before + after <= 3200
    assert last_loss(output) < 1


@pytest.mark.slow
def test_two_loaders(tmp_path):
    output = run("two_loaders.py", tmp_path)
    assert "epoch 1: 4 steps" in output
    assert last_loss(output) < 0.1


@pytest.mark.slow
def test_question_answering(tmp_path):
    right = re.search(r"epoch 2: (\d+) of 512 right", run("question_answering.py", tmp_path))
    assert int(right[1]) > 480


@pytest.mark.slow
def test_video_validation(tmp_path):
    assert run("video_validation.py", tmp_path).count("37 of 37 clips right") == 2


@pytest.mark.slow
def test_price_windows_and_install_in_a_real_kernel(tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    from jupyter_client import KernelManager

    notebook = json.loads((EXAMPLES / "price_windows.ipynb").read_text(encoding="utf-8"))
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells += [
        "from torch.utils.data import DataLoader",
        "stoker.install()",
        "plain = DataLoader(Jittered(windows), 8, num_workers=1, multiprocessing_context='spawn')",
        "print(sum(len(target) for _, target in plain), 'after install')",
    ]
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    kernel, said = KernelManager(ip="127.0.0.1"), []
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(100)
        for cell in cells:
            reply = client.execute_interactive(cell, output_hook=said.append, timeout=100)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    output = "".join(message["content"].get("text", "") for message in said)
    assert "1140 windows" in output
    assert "1140 after install" in output
    assert last_loss(output) < 0.02


@pytest.mark.slow
def test_the_notebook_script_that_hangs_on_torchs_loader():
    pytest.importorskip("pandas")
    code = (ROOT / "benchmarks" / "scripts" / "notebook_hang.py").read_text(encoding="utf-8")
    done = python(*STOKER_RUN, "--", sys.executable, "-c", code)
    assert (done.stdout, done.returncode) == ("2000 windows\n", 0), done.stderr
