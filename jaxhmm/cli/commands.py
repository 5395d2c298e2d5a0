"""The commands, their options, and the reporting of mistakes."""

import io
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from typer import Argument, Option

from jaxhmm.cli import config, discrete
from jaxhmm.cli.demo import run_demo
from jaxhmm.cli.experiment import run_experiment
from jaxhmm.cli.output import Report, check_folder, write_report
from jaxhmm.cli.tables import Layout

app = typer.Typer(add_completion=False, rich_markup_mode=None, help="Markov models in JAX.")

DataFile = Annotated[Path, Argument(help="A CSV or .npy file, with time down the rows.")]
Out = Annotated[Path, Option(help="The folder for the results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results in the folder.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of all randomness.")]
Float64 = Annotated[bool, Option("--float64", help="Compute in double precision.")]
Draws = Annotated[int, Option(min=0, help="Draws from the posterior of a continuous state.")]
Column = Annotated[list[str] | None, Option(help="A column of data. Repeat it for more.")]
Sequence = Annotated[str | None, Option(help="The column that says whose sequence a row is in.")]
Delimiter = Annotated[str | None, Option(help="By default, whichever of , ; tab and | fits.")]
Decimal = Annotated[str | None, Option(help="The decimal mark: . (the default) or ,")]
SkipRows = Annotated[int, Option(help="The number of lines above the header.")]
Header = Annotated[bool, Option(help="Without a header, the columns are called 1, 2 and so on.")]
BlankRows = Annotated[str | None, Option(help="What an empty row is: 'missing' or 'skip'.")]
Missing = Annotated[list[str] | None, Option(help="Text that marks a missing value.")]
Encoding = Annotated[str, Option(help="The file's text encoding.")]


@app.command()
def demo(out: Out, seed: Seed = 0, overwrite: Overwrite = False) -> None:
    """Fit and decode both kinds of model, on simulated data."""
    _deliver(lambda: run_demo(seed), out, overwrite)


@app.command()
def fit(
    context: typer.Context,
    data: DataFile,
    out: Out,
    kind: Annotated[str, Option(help="hmm, chain, ar1 or random-walk.")] = "hmm",
    family: Annotated[
        str | None, Option(help=f"{', '.join(discrete.FAMILIES)}. By default, normal.")
    ] = None,
    states: Annotated[
        list[int] | None, Option(help="An HMM's states: by default 2. Repeat it to choose by BIC.")
    ] = None,
    stationary: Annotated[bool, Option("--stationary", help="Start the HMM at rest.")] = False,
    draws: Draws = 0,
    column: Column = None,
    sequence: Sequence = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    skip_rows: SkipRows = 0,
    header: Header = True,
    blank_rows: BlankRows = None,
    missing: Missing = None,
    encoding: Encoding = "utf-8-sig",
    seed: Seed = 0,
    float64: Float64 = False,
    overwrite: Overwrite = False,
) -> None:
    """Fit a model to a file, and decode the file with it."""
    given = {"kind": kind, "family": family, "states": states, "stationary": stationary}
    _run_options(context.params, fit={name: value for name, value in given.items() if value})


@app.command()
def decode(
    context: typer.Context,
    model: Annotated[Path, Argument(help="A saved model.")],
    data: DataFile,
    out: Out,
    draws: Draws = 0,
    column: Column = None,
    sequence: Sequence = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    skip_rows: SkipRows = 0,
    header: Header = True,
    blank_rows: BlankRows = None,
    missing: Missing = None,
    encoding: Encoding = "utf-8-sig",
    seed: Seed = 0,
    float64: Float64 = False,
    overwrite: Overwrite = False,
) -> None:
    """Decode a file with a saved model. By default it reads the columns that were fitted."""
    _run_options(context.params, model={"file": str(model)})


@app.command()
def run(
    file: Annotated[Path, Argument(metavar="CONFIG", help="A TOML file.")],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Run the experiment that a config describes."""
    _run(config.read_config(file), file.parent, out, overwrite)


def execute(arguments: list[str]) -> int:
    """Runs a command line, and returns its exit status. A user's mistake takes one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return app(arguments or ["--help"], prog_name="jaxhmm", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _complain(error.format_message(), 2)  # pyright: ignore
    except OSError as error:
        return _complain(f"{error.filename}: {error.strerror}." if error.filename else error, 1)
    except (ValueError, MemoryError) as error:
        hint = " Here that is --float64, or float64 = true." * ("jax_enable_x64" in str(error))
        return _complain(f"{error}{hint}", 1)


def _run_options(options: dict[str, Any], **sections: dict) -> None:
    """Turns a command's options into the experiment that a config would give."""
    layout = {name: options[name] for name in Layout.model_fields}
    layout |= {name: list(layout[name] or []) for name in ("column", "missing")}
    settings = {name: options[name] for name in ("seed", "float64")} | sections
    settings["data"] = layout | {"file": str(options["data"])}
    settings["sample"] = {"num_steps": options["draws"]} if options["draws"] else None
    _run(config.check_experiment(settings), Path(), Path(options["out"]), options["overwrite"])


def _run(experiment: config.Experiment, folder: Path, out: Path, overwrite: bool) -> None:
    with jax.enable_x64(experiment.float64 or jax.enable_x64.value):
        _deliver(lambda: run_experiment(experiment, folder), out, overwrite)


def _deliver(work: Callable[[], Report], out: Path, overwrite: bool) -> None:
    check_folder(out, overwrite)
    with warnings.catch_warnings(record=True) as caught:
        for category in (UserWarning, RuntimeWarning):
            warnings.simplefilter("always", category)
        report = work()
        text = "\n".join(report.lines)
        cautions = list(dict.fromkeys(str(warning.message) for warning in caught))
        report.lines += [caution for caution in cautions if caution not in text]
        write_report(report, out, overwrite)
    print(f"{text}\nWrote summary.txt, results.csv, figure.png and model.npz to {out}")
    for caution in cautions:
        _complain(f"warning: {caution}", 0)


def _complain(message: Any, status: int) -> int:
    print("jaxhmm:", " ".join(str(message).split()), file=sys.stderr)
    return status
