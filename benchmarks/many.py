"""Measure Mix, Zip and resuming against their peers; print each target as met or missed (Linux).

Every measurement is a fresh process. Figures are medians of interleaved rounds. Exits with 1 if a
target is missed.
"""

from __future__ import annotations

import argparse
import sys
import warnings

import many_mix
import many_resume
import many_zip
from harness import machine

PARTS = {
    "mix": many_mix.report,
    "mix-memory": many_mix.report_memory,
    "zip": many_zip.report,
    "resume": many_resume.report,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--only", metavar="TEXT", default="", help="just the contenders with this in their name")
    add("--cap-gb", type=float, default=8, help="for one measurement; default: 8")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}")
    warnings.filterwarnings("ignore", "This DataLoader will create|.set_vital")
    print(machine())
    outcomes = []
    for part in options.parts or PARTS:
        print(flush=True)
        outcomes += [target["outcome"] for target in PARTS[part](options)]
    return int("MISSED" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
