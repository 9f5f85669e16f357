"""Builds the native core into a wheel. Run as a script, it builds the core in the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "src" / "stoker" / "_speedups"
NAME = "libcore.dll" if os.name == "nt" else "libcore.so"
# A fused multiply-add would round the weights of a resize differently from Pillow.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-fPIC", "-shared"]


def system_compiler() -> list[str] | None:
    commands = (
        [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["cc"], ["gcc"], ["clang"]]
    )
    return next((command for command in commands if shutil.which(command[0])), None)


def build(target: Path, *flags: str) -> None:
    """Compile the core to `target`, or raise CalledProcessError."""
    # Unless it is told otherwise, zig compiles for this very processor.
    compiler = system_compiler() or [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    sources = sorted(map(str, (FOLDER / "core").glob("*.c")))
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, NAME)
        subprocess.run([*compiler, *FLAGS, *flags, *sources, "-o", str(draft), "-lm"], check=True)
        target.unlink(missing_ok=True)  # Writing over it would crash a process that has it loaded.
        shutil.copy(draft, target)


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class NativeCore(BuildHookInterface):
        def dependencies(self) -> list[str]:
            return [] if system_compiler() else ["ziglang"]

        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            self._folder = tempfile.TemporaryDirectory()
            in_place = version == "editable"
            target = (FOLDER if in_place else Path(self._folder.name)) / NAME
            try:
                build(target)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"stoker is built without its native core: {error}")
                return
            if not in_place:
                # The core needs no Python headers, so one wheel serves every version of Python.
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")
                build_data["force_include"][str(target)] = f"stoker/_speedups/{NAME}"

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            self._folder.cleanup()

    return NativeCore


if __name__ == "__main__":
    build(FOLDER / NAME, *sys.argv[1:])
