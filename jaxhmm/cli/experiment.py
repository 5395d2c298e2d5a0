"""Runs an experiment: finds its model and its data, fits, and decodes."""

from pathlib import Path

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

import jaxhmm as jh
from jaxhmm.cli import config, continuous, discrete
from jaxhmm.cli.output import Report
from jaxhmm.cli.sheet import unused
from jaxhmm.cli.tables import Table, read_table
from jaxhmm.core.summary import describe
from jaxhmm.runtime.devices import require_memory
from jaxhmm.storage import load_metadata
from jaxhmm.storage.descriptions import build, construct

Model = jh.MarkovChain | jh.HMM | jh.StateSpaceModel
# The results hold the whole transition matrix, as text.
_MOST_LABELS = 2000
_METHODS = {
    "solver": {each.__name__: each for each in (jh.Newton, jh.GradientDescent, jh.Accelerated)},
    "sampler": {each.__name__: each for each in (jh.BlockHMC, jh.ULA)},
}


def run_experiment(experiment: config.Experiment, folder: Path) -> Report:
    """Files are looked for in `folder`."""
    solving = _options(experiment.map or config.Map(), "map")
    sampling = experiment.sample and _options(experiment.sample, "sample")
    model, saved = _read_model(experiment.model, folder)
    fit = experiment.fit
    kind = fit and fit.kind
    hidden_path = kind in ("ar1", "random-walk") if kind else isinstance(model, jh.StateSpaceModel)
    if not hidden_path and (experiment.map or experiment.sample):
        raise ValueError("MAP paths and sampling are for models with a continuous state.")

    data_key, fit_key, sample_key = jax.random.split(jax.random.key(experiment.seed), 3)
    if experiment.simulate:
        assert model is not None
        table = _simulate(model, experiment.simulate, data_key)
    else:
        assert experiment.data is not None
        table = _read_data(experiment.data, folder, fit, saved)
    if table.covariates and (kind == "chain" or isinstance(model, jh.MarkovChain)):
        raise ValueError("A chain takes no covariates: leave out --input.")
    lines = _introduce(table)
    if fit:
        model, summary = _fit(model, table, fit, fit_key)
        lines += summary

    assert model is not None
    if isinstance(model, jh.MarkovChain):
        report = discrete.describe_chain(model, table)
    else:
        if isinstance(model, jh.HMM):
            report = discrete.decode_hmm(model, table)
        else:
            report = continuous.decode_path(model, table, sample_key, solving, sampling)
        given = table.columns or {"step": np.arange(len(table.data[table.names[0]]))}
        renamed = {unused(name, report.columns, given): part for name, part in given.items()}
        report.columns = renamed | report.columns
    report.lines[:0] = lines
    report.metadata = {"labels": table.labels and table.labels.names}
    if table.columns.keys() >= table.data.keys():
        report.metadata |= {"columns": table.names, "sequence": table.sequence}
        report.metadata["inputs"] = list(table.covariates)
    return report


def _introduce(table: Table) -> list[str]:
    y = table.y
    lines = [f"{len(y.values):,} steps of {', '.join(table.names[:10])}"]
    lines[0] += f", in {len(y):,} sequences" * (len(y) > 1)
    if table.covariates:
        lines += [f"Covariates, in order: {', '.join(table.covariates)}"]
    if table.labels:
        lines += ["Labels, from code 0: " + ", ".join(map(repr, table.labels.names[:20]))]
    return lines


def _read_model(description: dict | None, folder: Path) -> tuple[Model | None, config.Saved]:
    """The model, and what was saved with it."""
    match description:
        case None:
            return None, config.Saved()
        case {"file": str(name), **rest} if not rest:
            model, saved = jh.load(folder / name), load_metadata(folder / name)
        case _:
            model, saved = build(description, "model", {}), {}
    if not isinstance(model, Model):
        raise ValueError("The model must be a MarkovChain, an HMM or a StateSpaceModel.")
    try:
        return model, config.Saved.model_validate(saved)
    except ValueError:
        # Metadata is anyone's to write, and this is not the command line's.
        return model, config.Saved()


def _read_data(
    data: config.Data, folder: Path, fit: config.Fit | None, saved: config.Saved
) -> Table:
    # What the model was fitted to is the default, wherever columns have names.
    if data.header and Path(data.file).suffix.lower() != ".npy":
        sequence = saved.sequence if data.sequence is None else data.sequence
        columns = {"column": data.column or saved.columns, "input": data.input or saved.inputs}
        data = data.model_copy(update=columns | {"sequence": sequence})
    data = data.model_copy(update={"sequence": data.sequence or None})
    labels = bool(fit and (fit.kind == "chain" or set(fit.family) == {"categorical"}))
    if saved.labels:
        labels = jh.Labels(saved.labels, sort=False)
    table = read_table(folder / data.file, data, labels)
    for name, column in table.data.items():
        if fit and np.isnan(column).all():
            raise ValueError(f"{data.file}: column {name!r} has no values to fit.")
    return table


def _simulate(model: Model, size: config.Simulate, key: PRNGKeyArray) -> Table:
    if size.dim and not isinstance(model, jh.StateSpaceModel):
        raise ValueError("simulate.dim is for models with a continuous state.")
    rows = size.steps * size.sequences
    require_memory(64 * rows * (size.dim or 1), "The simulation", "Lower simulate.steps.")
    options = {"dim": size.dim} if size.dim else {}
    draws = [model.sample(k, size.steps, **options) for k in jax.random.split(key, size.sequences)]
    pairs = [draw if isinstance(draw, tuple) else (draw, draw) for draw in draws]
    truth, y = (np.concatenate(parts).reshape(rows, -1) for parts in zip(*pairs, strict=True))
    table = Table({}, {f"y{k}": column for k, column in enumerate(y.T)})
    if size.sequences > 1:
        table.sequence = "sequence"
        table.columns["sequence"] = table.groups = np.arange(rows) // size.steps
    table.columns |= table.data
    table.columns |= {f"truth{k}": column for k, column in enumerate(truth.T)}
    return table


def _fit(
    model: Model | None, table: Table, fit: config.Fit, key: PRNGKeyArray
) -> tuple[Model, list[str]]:
    y, inputs = table.y, table.inputs
    if fit.kind == "hmm":
        return discrete.fit_hmm(table, fit.family, fit.states, fit.stationary, key)
    if fit.kind == "chain":
        if len(table.labels or ()) > _MOST_LABELS:
            raise ValueError(f"The column has over {_MOST_LABELS} labels; group them into fewer.")
        chain = jh.fit_chain(y)
        return chain, [describe(chain, chain.standard_errors(y))]
    if fit.kind:
        if len(set(fit.family)) > 1:
            raise ValueError(f"The families are {fit.family}, but a continuous state takes one.")
        model = continuous.starting_model(table, fit.family[0], fit.kind == "random-walk")
    if model is None or isinstance(model, jh.MarkovChain):
        raise ValueError('A chain is fitted from the data alone: give kind = "chain" under [fit].')
    if isinstance(model, jh.HMM):
        result = jh.fit_em(model, y, inputs=inputs, frozen=fit.frozen)
    else:
        result = jh.fit_gradient(model, y, inputs=inputs, frozen=fit.frozen, key=key)
    return result.model, [str(result)]


def _options(section: config.Map | config.Sample, place: str) -> dict:
    """A section as keyword arguments for `map_path` or `sample_paths`."""
    options = section.model_dump(exclude_none=True)
    options["windows"] = jh.Windows(**options["windows"])
    for name in options.keys() & _METHODS.keys():
        kind = options[name].pop("type", None)
        options[name] = construct(_METHODS[name], kind, options[name], f"{place}.{name}")
    return options
