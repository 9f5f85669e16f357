"""Run one of stoker's benchmarks (Linux). Figures are medians of interleaved rounds."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from pathlib import Path

from benchmarks.harness import Bench

# command -> its module, and what it measures
COMMANDS = {
    "loader": ("loader.speed", "speed and memory on each job, against other loaders"),
    "chart": ("loader.chart", "draw the results of `loader --json` as an SVG"),
    "soak": ("loader.soak", "200 epochs while workers are killed"),
    "tokens": ("streams.tokens", "a stream of tokens, against torchdata and LitData"),
    "buckets": ("streams.buckets", "Buckets over ten million lengths"),
    "even-ranks": ("streams.even_ranks", "what even_ranks adds to a step"),
    "file-cache": ("storage.file_cache", "cache= on a slow drive, and on a million files"),
    "storage": ("storage.speed", "caches, packs and Windows, against files and other stores"),
    "ray": ("ray_backend.speed", "the Ray back end against the local one and Ray Data"),
    "scripts": ("scripts.speed", "unchanged scripts, before and after `stoker run`"),
    "gpu": ("training.gpu", "ResNet-50's steps a second"),
    "doctor": ("doctor.overhead", "how much `stoker doctor` slows a run"),
    "advice": ("doctor.advice", "what the doctor advises for each job, and what that gains"),
}


def main() -> int:
    top = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    # Only the chosen module is imported, since each needs other libraries.
    chosen, rest = top.parse_known_args()
    module = importlib.import_module(f"benchmarks.{COMMANDS[chosen.command][0]}")
    parser = argparse.ArgumentParser(f"{top.prog} {chosen.command}", description=module.__doc__)
    Bench.add_arguments(parser)
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    options = parser.parse_args(rest)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")

    search = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, search)), GLOO_SOCKET_IFNAME="lo")
    warnings.filterwarnings("ignore", "This DataLoader will create|.set_vital|The loop spends")
    return module.run(Bench(options)) or 0


if __name__ == "__main__":
    sys.exit(main())
