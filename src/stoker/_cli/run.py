"""`stoker run`: a command in whose every Python process torch's DataLoader is stoker's."""

import argparse
import json
import os
from collections.abc import Sequence

from stoker._cli.arguments import checked, number_or_text, threads
from stoker._integrations.install import HOOK
from stoker._launch import target
from stoker._launch.hooks import hooked_environment
from stoker._launch.options import OPTIONS_VARIABLE, is_disabled, run_options
from stoker._launch.process import become
from stoker._util.sizes import parse_bytes

_share = checked(float, lambda share: 0 <= share <= 1, "a share from 0 to 1, such as 0.2")


def main(arguments: Sequence[str]) -> int:
    flags, command = target.parse(_parser(), arguments)
    if is_disabled():
        return become(command, os.environ)
    given = {name: value for name, value in vars(flags).items() if value is not None}
    options = json.dumps(run_options() | given)
    return become(command, hooked_environment(HOOK, {OPTIONS_VARIABLE: options}))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stoker run",
        usage="%(prog)s [--threads N] [--memory SIZE] [--on-error skip] [--skip-limit SHARE] "
        f"[--no-speedups] {target.FORMS}",
        description="Run a script as it is, with stoker's loader in place of torch's.",
        epilog="With STOKER_DISABLE=1 the script runs on torch's loader.",
    )
    add = parser.add_argument
    add("--threads", type=threads, metavar="N", help="concurrent __getitem__ calls per worker")
    add("--memory", type=_memory, metavar="SIZE", help="each loader's budget, such as 2GB")
    add(
        "--on-error",
        "--on_error",
        choices=("raise", "skip"),
        help="skip: report a bad sample, and go on without it",
    )
    add(
        "--skip-limit",
        "--skip_limit",
        type=_share,
        metavar="SHARE",
        help="the share of samples that --on-error skip may drop; 0.05 unless given",
    )
    add(
        "--no-speedups",
        dest="speedups",
        action="store_const",
        const=False,
        help="leave decoding, resizing and reading to the libraries alone",
    )
    return parser


def _memory(argument: str) -> int | str:
    try:
        if argument != "auto":
            parse_bytes(argument)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return number_or_text(argument)
