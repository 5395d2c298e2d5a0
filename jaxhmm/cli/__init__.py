"""The `jaxhmm` command."""

import importlib.util
import sys


def main() -> None:
    """Runs the command, or says what to install."""
    if not all(map(importlib.util.find_spec, ["typer", "pydantic", "matplotlib"])):
        sys.exit("jaxhmm: the command line needs its extra: install jaxhmm[cli].")
    from jaxhmm.cli.commands import execute

    sys.exit(execute(sys.argv[1:]))
