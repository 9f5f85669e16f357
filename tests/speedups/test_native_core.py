"""Building the native core, and fuzzing it under AddressSanitizer and UBSan."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CORE = "stoker/_native/libcore.so"
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
LOAD_A_PICTURE = """
import io, numpy, stoker, warnings
from PIL import Image

class Pictures(list):
    def __getitem__(self, index):
        return numpy.array(Image.new("RGB", (9, 9), "red").resize((4, 4)))

warnings.simplefilter("always")
for workers in (2, 0):
    loader = stoker.DataLoader(Pictures(range(8)), 2, num_workers=workers)
    assert [batch[0, 0, 0].tolist() for batch in loader] == [[255, 0, 0]] * 4
print(stoker.__file__, loader.stats().speedups.get("resize"), loader.stats().slow_paths)
"""

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc"
)


def python(*arguments, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout[-100:] + done.stderr[-4000:]
    return done


@pytest.mark.slow
def test_no_input_makes_the_core_touch_other_memory(tmp_path, monkeypatch):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no AddressSanitizer here")
    monkeypatch.setenv("CC", "gcc")
    runpy.run_path(ROOT / "hatch_build.py")["build"](tmp_path / "core.so", "-O1", "-g", *SANITIZERS)
    done = python(
        *(HERE / "fuzz_core.py", tmp_path / "core.so", 0, 1000),
        LD_PRELOAD=runtime,
        PYTHONPATH=os.pathsep.join(sys.path),
        PYTHONMALLOC="malloc",
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
    )
    counts = re.findall(r": (\d+)", done.stdout.splitlines()[-1])
    assert len(counts) == 5 and min(map(int, counts)) > 50, done.stdout[-200:]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The unpacked sdist, so that a file missing from it fails the builds."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("sdist")
    python("-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    (path,) = folder.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        assert not [name for name in archive.getnames() if "libcore" in name]
        archive.extractall(folder, filter="data")
    return folder / path.name.removesuffix(".tar.gz")


def install_and_load(sources, folder, **variables):
    """The wheel's name and files, and the outcome of loading with it."""
    python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=sources, **variables)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        done = python("-c", LOAD_A_PICTURE, cwd=folder, PYTHONPATH=str(folder))
        assert done.stdout.startswith(str(folder))
        return wheel.name, archive.namelist(), done


@pytest.mark.slow
def test_a_wheel_from_the_sdist_has_the_core(sources, tmp_path):
    name, files, done = install_and_load(sources, tmp_path, CC="a-compiler-that-is-gone")
    assert re.match(r"stoker_loader-\d[\d.]+-py3-none-linux_", name) and files.count(CORE) == 1
    assert done.stdout.endswith(" 8 {}\n") and "native core" not in done.stderr


@pytest.mark.slow
def test_if_the_build_fails_stoker_works_and_says_so_once(sources, tmp_path):
    name, files, done = install_and_load(sources, tmp_path, CC="false")
    assert name.endswith("-py3-none-any.whl") and CORE not in files
    assert done.stdout.endswith(" None {'the native core is missing': 8}\n")
    assert done.stderr.count("StokerWarning: stoker's native core is missing") == 1


def test_zig_is_asked_for_only_if_no_compiler_works(sources, tmp_path):
    def requirements(**variables):
        program = "import hatchling.build as b; print(*b.get_requires_for_build_wheel())"
        return python("-c", program, cwd=sources, CC="", **variables).stdout

    (tmp_path / "cc").symlink_to(shutil.which("false"))
    assert "ziglang" in requirements(PATH=str(tmp_path))
    assert "ziglang" not in requirements(PATH=f"{tmp_path}:{os.environ['PATH']}")


def test_no_compiler_but_zig_is_used_on_windows(monkeypatch):
    choose = runpy.run_path(ROOT / "hatch_build.py")["system_compiler"]
    with monkeypatch.context() as patch:
        patch.setenv("CC", sys.executable)
        patch.setattr(sys, "platform", "win32")
        chosen = choose()
    assert chosen is None
