"""What an experiment is made of. Every command but the demo is one."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from jaxhmm.cli.options import ReadOptions

Kind = Literal["hmm", "chain", "ar1", "random-walk"]
Size = Annotated[int, Field(gt=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]


class _Section(pydantic.BaseModel, extra="forbid", strict=True):
    """A table of a config, in which an unknown key is an error."""


class Data(ReadOptions):
    file: str


class Saved(pydantic.BaseModel):
    """What the command line keeps beside a model: how its data was read."""

    columns: list[str] = []
    inputs: list[str] = []
    sequence: str | None = None
    labels: list[str] | None = None


class Simulate(_Section):
    steps: Size
    sequences: Size = 1
    dim: Size | None = None


class Fit(_Section):
    """With a `kind`, a fit from the data alone; without one, from the experiment's model."""

    kind: Kind | None = None
    family: Annotated[
        list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x), Field(min_length=1)
    ] = ["normal"]
    states: Annotated[list[PositiveInt], Field(min_length=1)] = [2]
    stationary: bool = False
    frozen: list[str] = []


class Windows(_Section):
    length: Size | None = None
    overlap: Count | None = None
    exchange: bool = True


class Map(_Section):
    tol: NonNegativeFloat = 1e-4
    max_steps: Size | None = None
    solver: dict[str, object] | None = None
    windows: Windows = Windows()


class Sample(_Section):
    num_steps: Size = 1000
    burn_in: Count | None = None
    num_chains: Size | None = None
    sampler: dict[str, object] | None = None
    windows: Windows = Windows()


class Experiment(_Section):
    seed: Count = 0
    float64: bool = False
    model: dict[str, object] | None = None
    data: Data | None = None
    simulate: Simulate | None = None
    fit: Fit | None = None
    map: Map | None = None
    sample: Sample | None = None

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> "Experiment":
        kind = self.fit and self.fit.kind
        if (self.data is None) == (self.simulate is None):
            raise ValueError("give one of [data] and [simulate]")
        if self.model is None and (self.simulate or not kind):
            raise ValueError("give a [model], or else [data] and a kind under [fit]")
        if self.model is not None and self.data and kind:
            raise ValueError("[model] is not used when [fit] has a kind; remove one of them")
        if self.fit:
            used = {"hmm": {"family", "states", "stationary"}, "chain": set(), None: {"frozen"}}
            for name in self.fit.model_fields_set - used.get(kind, {"family"}) - {"kind"}:
                raise ValueError(f"{name} does not apply to a fit with kind {kind or 'left out'}")
        return self


def read_config(path: Path) -> Experiment:
    """The experiment in a TOML file."""
    try:
        return check_experiment(tomllib.loads(path.read_text("utf-8-sig")))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def check_experiment(settings: dict) -> Experiment:
    """The experiment, or a one-line error that names the key."""
    try:
        return Experiment.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also leaves the right one missing, which says less.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        raise ValueError(f"{key} is not a known key; check its spelling and its section.")
    message = first["msg"].removeprefix("Value error, ")
    raise ValueError(f"{key}: {message}." if key else f"{message}.")
