"""What every benchmark shares: interleaved rounds in fresh processes, and tables of medians.

A benchmark is a module with `run(bench)`, and with `add_arguments(parser)` if it has options:

    runs = bench.race({"stock": measure_stock, "stoker": measure_stoker})
    bench.report("loader", runs, {"rate": "samples/s"}, against="stock")

A measurement is a function that takes a `Meter` and returns a dict of figures.
"""

from benchmarks.harness.isolation import MB, Figures, Meter, isolated
from benchmarks.harness.machine import evict, machine, touch, usable_cores
from benchmarks.harness.rounds import Bench, Runs, add_jobs, median, print_table, ratio

__all__ = ["MB", "Bench", "Figures", "Meter", "Runs", "add_jobs", "evict", "isolated"]
__all__ += ["machine", "median", "print_table", "ratio", "touch", "usable_cores"]
