"""`stoker run`: a command in whose every Python process torch's DataLoader is stoker's."""

import argparse
import json
import os
from collections.abc import Sequence

from stoker._cli import arguments as flags
from stoker._integrations.install import HOOK
from stoker._launch import target
from stoker._launch.hooks import hooked_environment
from stoker._launch.options import LAUNCHER_VARIABLE, OPTIONS_VARIABLE, is_disabled, run_options
from stoker._launch.process import become


def main(arguments: Sequence[str]) -> int:
    given, command = target.parse(_parser(), arguments)
    if is_disabled():
        return become(command, os.environ)
    variables = {OPTIONS_VARIABLE: options_text(given), LAUNCHER_VARIABLE: str(os.getpid())}
    return become(command, hooked_environment(HOOK, variables))


def options_text(given: argparse.Namespace) -> str:
    """The flags, added to those of any `stoker run` around this command."""
    return json.dumps(run_options() | {k: v for k, v in vars(given).items() if v is not None})


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker run",
        usage=f"%(prog)s [OPTIONS] {target.FORMS}",
        description="Run a script as it is, with stoker's loader in place of torch's.",
        epilog="With STOKER_DISABLE=1 the script runs on torch's loader.",
    )
    add = parser.add_argument
    add("--workers", type=flags.workers, metavar="N|auto", help="in place of each num_workers")
    add("--threads", type=flags.threads, metavar="N", help="concurrent __getitem__ calls a worker")
    add("--memory", type=flags.size, metavar="SIZE", help="each loader's budget, such as 2GB")
    add_sample_flags(parser)
    add("--seeding", choices=("sample", "worker"), help="worker: exactly torch's random draws")
    add(
        "--stateless",
        action="store_const",
        const=True,
        help="no sample depends on which worker loads it, so workers may share a batch",
    )
    add(
        "--no-repair",
        dest="repair",
        action="store_const",
        const=False,
        help="only warn of the mistakes that repeat or lose samples on torch's loader",
    )
    add("--even-ranks", choices=("stop", "repeat"), help="give all ranks as many steps")
    add("--on-error", "--on_error", choices=("raise", "skip"), help="skip: go on past a bad sample")
    add(
        "--skip-limit",
        "--skip_limit",
        type=flags.share,
        metavar="SHARE",
        help="the share of samples that --on-error skip may drop; 0.05 unless given",
    )
    add("--quiet", action="store_const", const=True, help="print no summary at the end")
    return parser


def add_sample_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that bear on how a sample is made."""
    add = parser.add_argument
    add("--cache", type=flags.size, metavar="auto|SIZE", help="keep small files and decoded images")
    add(
        "--cache-path", type=flags.folder, metavar="DIR", help="keep them on a disk, for later runs"
    )
    add(
        "--no-speedups",
        dest="speedups",
        action="store_const",
        const=False,
        help="leave decoding, resizing and reading to the libraries alone",
    )
