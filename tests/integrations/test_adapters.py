"""A framework that has changed under its adapter costs only that adapter."""

import pytest
from integration_kit import python

FRAMEWORK_FIRST = "import lightning.pytorch.trainer.trainer, stoker"
STOKER_FIRST = "import stoker, lightning.pytorch.trainer.trainer"


@pytest.mark.parametrize("imports", [FRAMEWORK_FIRST, STOKER_FIRST])
@pytest.mark.slow
def test_an_error_in_an_adapter_breaks_no_import(tmp_path, imports):
    folder = tmp_path / "lightning" / "pytorch" / "trainer" / "connectors"
    folder.mkdir(parents=True)
    (tmp_path / "lightning" / "__init__.py").touch()
    (folder / "data_connector.py").write_text("_process_dataloader = 'no longer a function'")
    (folder.parent / "trainer.py").write_text("from .connectors import data_connector")
    done = python("-c", f"{imports}; print(stoker.__version__)", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.strip(), done.stderr
    assert "lightning.pytorch.trainer.trainer failed" in done.stderr
    assert "AttributeError" in done.stderr
