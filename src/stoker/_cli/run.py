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
    flags.add_option_flags(parser)
    add("--quiet", action="store_const", const=True, help="print no summary at the end")
    return parser
