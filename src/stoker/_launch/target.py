"""Reads `[OPTIONS] script ARGS`, `[OPTIONS] -m module ARGS` and `[OPTIONS] -- command ARGS`."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence

FORMS = "(SCRIPT | -m MODULE | -- COMMAND) [ARGS ...]"


def parse(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Return the parser's options and the command to run, or exit with a usage error.

    Everything after the target is the target's. Each option takes one value or none.
    """
    switches = [name for each in parser._actions if each.nargs == 0 for name in each.option_strings]
    at = 0
    while at < len(arguments) and _is_option(arguments[at]):
        is_switch = any(name.startswith(arguments[at]) for name in switches)  # Perhaps shortened.
        at += 1 if is_switch or "=" in arguments[at] else 2
    options, target = parser.parse_args(arguments[:at]), list(arguments[at:])
    if target in ([], ["--"], ["-m"]):
        parser.error("nothing to run: give a script, -m MODULE, or -- and a command")
    if target[0] == "--":
        # An environment that is not activated still has its own python and torchrun.
        beside = shutil.which(target[1], path=os.path.dirname(sys.executable))
        program = target[1] if shutil.which(target[1]) else beside
        if program is None:
            hint = " (to run a Python script, leave out --)" if target[1].endswith(".py") else ""
            parser.error(f"command not found or not executable: {target[1]}{hint}")
        return options, [program, *target[2:]]
    if not target[0].startswith("-m") and not os.path.exists(target[0]):
        hint = " (to run a command, put -- before it)" if shutil.which(target[0]) else ""
        parser.error(f"no such script: {target[0]}{hint}")
    return options, [sys.executable, *target]


def _is_option(argument: str) -> bool:
    return argument.startswith("-") and argument != "--" and not argument.startswith("-m")
