"""torch's loader on Pillow-SIMD, which $PILLOW_SIMD names the folder of.

It takes Pillow's place, so it is measured in a new interpreter, whose memory is not comparable.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from unittest.mock import Mock

from benchmarks.harness import Figures, Meter
from benchmarks.loader.contenders import Setup, measure_loader

if "PILLOW_SIMD" not in os.environ:
    raise ImportError("$PILLOW_SIMD is not set")


def measure(name: str, setup: Setup, meter: Meter) -> Figures:
    search = os.pathsep.join([os.environ["PILLOW_SIMD"], os.environ["PYTHONPATH"]])
    request = pickle.dumps((name.replace("simd", "stock"), setup))
    command, variables = [sys.executable, "-m", __name__], os.environ | {"PYTHONPATH": search}
    return pickle.loads(subprocess.check_output(command, input=request, env=variables))


if __name__ == "__main__":
    pickle.dump(measure_loader(*pickle.load(sys.stdin.buffer), Mock()), sys.stdout.buffer)
