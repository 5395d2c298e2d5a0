"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import importlib
import itertools
import pkgutil

import jax

import benchmarks
from benchmarks import report

HELPERS = {"__main__", "harness", "report"}
# These run only by name: they need Linux, and some need minutes and gigabytes of disk.
HEAVY = {"discrete_scale", "full_scale", "many_fits", "two_cores"}


def main():
    suites = sorted({module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - HELPERS)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(suites)}")
    parser.add_argument("--no-peers", action="store_true", help="time jaxhmm alone")
    parser.add_argument("--write", action="store_true", help="update the docs' tables and figure")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(suites):
        parser.error(f"there is no suite named {', '.join(sorted(unknown))}")

    print(f"JAX {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}")
    for suite in options.suites or [suite for suite in suites if suite not in HEAVY]:
        jax.clear_caches()
        rows = importlib.import_module(f"benchmarks.{suite}").run(peers=not options.no_peers)
        tables = []
        for group, members in itertools.groupby(rows, lambda row: row.group):
            tables.append(report.table(group, list(members)))
            print(f"\n{tables[-1]}", flush=True)
        if options.write:
            report.update(suite, tables)


if __name__ == "__main__":
    main()
