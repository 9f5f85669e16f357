"""What an installed copy offers, and what importing it costs."""

import subprocess
import sys

import stoker

PUBLIC = {"DataLoader", "Mix", "Zip", "Records", "Windows", "Packed", "cached", "pack"}
PUBLIC |= {"doctor", "install", "StokerError", "StokerWarning", "Stream", "Buckets", "verify"}


def test_nothing_is_public_by_accident():
    assert set(stoker.__all__) == PUBLIC
    assert all(callable(getattr(stoker, name)) for name in PUBLIC)
    assert {name for name in dir(stoker) if not name.startswith("_")} - {"callbacks"} == PUBLIC


def test_loading_imports_no_extra():
    program = """
import sys, stoker
assert len(list(stoker.DataLoader(range(8), 4, num_workers=1))) == 2
print(*{name.partition(".")[0] for name in sys.modules})
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"pyarrow", "pandas", "fsspec", "ray", "PIL", "lightning", "accelerate"}
    assert not heavy.intersection(imported)
