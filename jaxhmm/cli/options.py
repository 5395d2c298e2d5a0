"""How a data file is to be read."""

from typing import Literal

import pydantic
from pydantic import Field


class ReadOptions(pydantic.BaseModel, extra="forbid", strict=True):
    """Each field is an option of the command line, and a key of a config's [data]."""

    column: list[str] = Field(default=[], description="A column of data. Repeat it for more.")
    input: list[str] = Field(default=[], description="A column of covariates. Repeat it for more.")
    sequence: str | None = Field(default=None, description="The column that names each sequence.")
    delimiter: str | None = Field(default=None, description="By default , ; tab or |, as fits.")
    decimal: Literal[".", ","] | None = Field(default=None, description="By default a point.")
    skip_rows: int = Field(default=0, ge=0, description="The number of lines above the header.")
    header: bool = Field(default=True, description="Without one, columns are called 1, 2, ...")
    blank_rows: Literal["skip", "missing"] | None = Field(
        default=None, description="Whether an empty row is no step, or a step with no data."
    )
    missing: list[str] = Field(default=[], description="Text that marks a missing value.")
    encoding: str = Field(default="utf-8-sig", description="The file's text encoding.")

    @property
    def named(self) -> set[str]:
        """The columns that the file must have."""
        return {*self.column, *self.input, self.sequence or ""} - {""}

    def others(self, names: list[str]) -> list[str]:
        """Those of `names` that could be data."""
        return [name for name in names if name not in ("", self.sequence, *self.input)]
