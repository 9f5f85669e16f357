"""`stoker verify`: whether a script's loaders give the same bits under stoker, and how fast."""

import argparse
from collections.abc import Sequence

from stoker._cli.arguments import add_option_flags
from stoker._cli.run import options_text
from stoker._cli.trials import results_of
from stoker._launch import target
from stoker._launch.options import OPTIONS_VARIABLE


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="stoker verify",
        usage=f"%(prog)s [OPTIONS] {target.FORMS}",
        description="Compare each loader's first batches under torch and under stoker, bit for "
        "bit, and time both. The script is stopped before its first batch.",
    )
    add_option_flags(parser, ["cache", "cache_path", "speedups"])
    given, command = target.parse(parser, arguments)
    status = 0
    for result in results_of(command, "verify", {OPTIONS_VARIABLE: options_text(given)}):
        print(f"stoker verify: {result['text']}", flush=True)
        status |= not result["identical"]
    print(f"stoker verify: the script was stopped where it {result['stop']}.")
    return status
