"""The `stoker` command: picks a subcommand and hands it the remaining arguments."""

import importlib
import sys
from collections.abc import Sequence

from stoker import StokerError, __version__

# name -> (module, function that takes the arguments and returns the exit status, summary)
_COMMANDS = {
    "demo": ("_cli.demo.command", "main", "race torch's DataLoader against stoker on pictures"),
    "run": ("_cli.run", "main", "run a script with stoker's loader in place of torch's"),
    "verify": ("_cli.verify", "main", "check that a script gets the same batches, and how fast"),
    "doctor": ("_cli.doctor", "main", "explain a slow, leaking or stuck input pipeline"),
    "pack": ("_cli.pack", "pack_main", "turn a dataset into a few large shards"),
    "info": ("_cli.pack", "info_main", "describe a pack and verify its checksums"),
}


def _usage() -> str:
    rows = "".join(f"  {name:<8}{summary}\n" for name, (_, _, summary) in _COMMANDS.items())
    return f"usage: stoker COMMAND [ARGS]\n\n{rows}\n`stoker COMMAND --help` says more."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name == "--version":
        print(f"stoker {__version__}")
        return 0
    if name not in _COMMANDS:
        print(f"stoker: unknown command {name!r}\n\n{_usage()}", file=sys.stderr)
        return 2
    module, function, _ = _COMMANDS[name]
    try:
        return int(getattr(importlib.import_module(f"stoker.{module}"), function)(rest))
    except StokerError as error:
        print(f"stoker {name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
