"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import importlib
import itertools
import pkgutil
import statistics

import jax

import benchmarks
from benchmarks.harness import HEADER, table_line

HELPERS = {"__main__", "figure", "harness"}
# These run only by name: they need Linux, and some need minutes and gigabytes of disk.
HEAVY = {"discrete_scale", "full_scale", "two_cores"}


def main():
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=sorted(modules - HELPERS - HEAVY))
    parser.add_argument("--no-peers", action="store_true", help="time jaxhmm alone")
    parser.add_argument("--figure", metavar="PNG", help="draw the speed-ups")
    options = parser.parse_args()

    print(f"JAX {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}")
    every_row = []
    for suite in options.suites:
        rows = importlib.import_module(f"benchmarks.{suite}").run(peers=not options.no_peers)
        for group, members in itertools.groupby(rows, lambda row: row.group):
            print(f"\n### {group}\n\n{HEADER}")
            ratios = []
            for row in members:
                print(table_line(row), flush=True)
                every_row.append(row)
                ratios += [row.speed_up] if row.peers else []
            if len(ratios) > 1:
                mean = statistics.geometric_mean(ratios)
                print(f"\nGeometric mean {mean:.1f}×, least {min(ratios):.1f}×.")
    if options.figure:
        importlib.import_module("benchmarks.figure").draw(every_row, options.figure)


if __name__ == "__main__":
    main()
