"""Builds the native core into a wheel. Run as a script, it builds the core in the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "src" / "stoker" / "_native"
NAME = "libcore.dll" if os.name == "nt" else "libcore.so"
# A fused multiply-add would round the weights of a resize differently from Pillow.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-fPIC", "-shared"]
# The compiler for Windows, and for a machine that has none. Where it has no wheel, it would fail
# the install.
ZIG = "ziglang; " + " or ".join(
    f"(sys_platform == '{system}' and platform_machine in '{machines}')"
    for system, machines in (
        ("linux", "x86_64 aarch64"),
        ("darwin", "x86_64 arm64"),
        ("win32", "AMD64 ARM64"),
    )
)


def system_compiler() -> list[str] | None:
    """$CC if it names a program, and else the first usual compiler that works."""
    if sys.platform == "win32":  # MinGW's gcc misaligns AVX2 spills, and cl takes other flags.
        return None
    chosen = shlex.split(os.environ.get("CC", ""))
    if chosen and shutil.which(chosen[0]):
        return chosen
    return next(([name] for name in ("cc", "gcc", "clang") if _works(name)), None)


def _works(compiler: str) -> bool:
    """A gcc may lack the C library's headers, and macOS has a `cc` even with no compiler."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <math.h>\nint probe;\n")
        command = [compiler, *FLAGS, "probe.c", "-o", NAME, "-lm"]
        try:
            return not subprocess.run(command, cwd=folder, capture_output=True).returncode
        except OSError:
            return False


def build(target: Path, *flags: str) -> None:
    """Compile the core to `target`, or raise CalledProcessError."""
    # Unless it is told otherwise, zig compiles for this very processor.
    compiler = system_compiler() or [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    sources = sorted(map(str, (FOLDER / "core").glob("*.c")))
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, NAME)
        # By default zig keeps its cache in the home folder, which may be read-only.
        environment = {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder, **os.environ}
        command = [*compiler, *FLAGS, *flags, *sources, "-o", str(draft), "-lm"]
        subprocess.run(command, check=True, env=environment)
        target.unlink(missing_ok=True)  # Writing over it would crash a process that has it loaded.
        shutil.copy(draft, target)


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface
    from packaging.tags import platform_tags

    def platform_tag() -> str:
        """This machine's, unless cibuildwheel builds for an older macOS. auditwheel widens it."""
        if target := os.environ.get("_PYTHON_HOST_PLATFORM"):
            return target.replace("-", "_").replace(".", "_")
        return next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))

    class NativeCore(BuildHookInterface):
        """If the core cannot be built, the wheel is a pure one without it."""

        def dependencies(self) -> list[str]:
            return [] if system_compiler() else [ZIG]

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self._folder = tempfile.TemporaryDirectory()
            in_place = version == "editable"
            target = (FOLDER if in_place else Path(self._folder.name)) / NAME
            try:
                build(target)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"stoker is built without its native core: {error}")
                target.unlink(missing_ok=True)  # An older build need not fit today's Python code.
                return
            if not in_place:
                # The core needs no Python headers, so one wheel serves every version of Python.
                build_data.update(pure_python=False, tag=f"py3-none-{platform_tag()}")
                build_data["force_include"][str(target)] = f"stoker/_native/{NAME}"

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            self._folder.cleanup()

    return NativeCore


if __name__ == "__main__":
    build(FOLDER / NAME, *sys.argv[1:])
