"""The commands, their options, and the reporting of mistakes."""

import inspect
import io
import sys
import warnings
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from typer import Argument, Option

from jaxhmm.cli import config, discrete
from jaxhmm.cli.demo import run_demo
from jaxhmm.cli.experiment import run_experiment
from jaxhmm.cli.options import ReadOptions
from jaxhmm.cli.output import FILES, Report, check_folder, write_report

app = typer.Typer(add_completion=False, rich_markup_mode=None, help="Markov models in JAX.")

# What the library's messages call for, in the words of the command line.
_HINTS = {"inputs=": "--input, or input = [...]"}

DataFile = Annotated[Path, Argument(help="A CSV or .npy file, with time down the rows.")]
Out = Annotated[Path, Option(help="The folder for the results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results in the folder.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="The seed of all randomness.")]


def _run_on_file(
    sections: dict,
    data: DataFile,
    out: Out,
    draws: Annotated[int, Option(min=0, help="Draws from a continuous state's posterior.")] = 0,
    seed: Seed = 0,
    float64: Annotated[bool, Option("--float64", help="Compute in double precision.")] = False,
    overwrite: Overwrite = False,
    **options: object,
) -> None:
    """Runs the experiment that a config with these `sections` and options would give."""
    settings = {"seed": seed, "float64": float64, "data": {"file": str(data)}} | sections
    settings["data"] |= {name: value for name, value in options.items() if value is not None}
    settings["sample"] = {"num_steps": draws} if draws else None
    _run(config.check_experiment(settings), Path(), out, overwrite)


def _file_command(sections: Callable[..., dict]) -> Callable[..., None]:
    """A command that takes the options of `sections`, of `_run_on_file` and of `ReadOptions`."""
    own = inspect.signature(sections).parameters
    options = [*own.values(), *list(inspect.signature(_run_on_file).parameters.values())[1:-1]]
    for name, field in ReadOptions.model_fields.items():
        hint = Annotated[field.annotation, Option(help=field.description)]
        default = None if field.default == [] else field.default
        options.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint))

    def command(**given: Any) -> None:
        _run_on_file(sections(**{name: given.pop(name) for name in own}), **given)

    signature = inspect.Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in options])
    vars(command).update(__signature__=signature)
    return app.command(sections.__name__, help=sections.__doc__)(command)


@app.command()
def demo(out: Out, seed: Seed = 0, overwrite: Overwrite = False) -> None:
    """Fit and decode both kinds of model, on simulated data."""
    _deliver(lambda: run_demo(seed), out, overwrite)


@_file_command
def fit(
    kind: Annotated[str, Option(help="hmm, chain, ar1 or random-walk.")] = "hmm",
    family: Annotated[
        list[str] | None,
        Option(help=f"{', '.join(discrete.FAMILIES)}. By default, normal. One, or one a column."),
    ] = None,
    states: Annotated[
        list[int] | None, Option(help="An HMM's states: by default 2. Repeat it to choose by BIC.")
    ] = None,
    stationary: Annotated[bool, Option("--stationary", help="Start the HMM at rest.")] = False,
) -> dict:
    """Fit a model to a file, and decode the file with it."""
    given = {"family": family, "states": states, "stationary": stationary}
    return {"fit": {"kind": kind} | {name: value for name, value in given.items() if value}}


@_file_command
def decode(model: Annotated[Path, Argument(help="A saved model.")]) -> dict:
    """Decode a file with a saved model. By default it reads the columns that were fitted."""
    return {"model": {"file": str(model)}}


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
        return _complain(error.format_message(), 2)
    except OSError as error:
        return _complain(f"{error.filename}: {error.strerror}." if error.filename else error, 1)
    except (ValueError, MemoryError) as error:
        hints = (f" Here that is {hint}." for name, hint in _HINTS.items() if name in str(error))
        return _complain(f"{error}{''.join(hints)}", 1)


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
    print(f"{text}\nWrote {', '.join(FILES)} to {out}")
    for caution in cautions:
        _complain(f"warning: {caution}", 0)


def _complain(message: object, status: int) -> int:
    print("jaxhmm:", " ".join(str(message).split()), file=sys.stderr)
    return status
