"""The folder of results: checked before the work, and written whole after it."""

import csv
import io
import operator
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from matplotlib.figure import Figure

from jaxhmm.core.models import AbstractModel
from jaxhmm.core.sequences import Sequences
from jaxhmm.runtime.files import atomic_write
from jaxhmm.storage.archive import write_model

FILES = ("summary.txt", "results.csv", "figure.png", "model.npz")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SUSPECT = frozenset("=+-@\t\r\n ")  # How such a cell can begin.
_PLAIN_NUMBER = re.compile(r"[+-]?[\d.]+([eE][+-]?\d+)?")
_ROWS_AT_ONCE = 2**16


@dataclass
class Report:
    """A command's results."""

    lines: list[str] = field(default_factory=list)
    columns: dict[str, list[str] | np.ndarray] = field(default_factory=dict)
    figure: Figure = field(default_factory=lambda: Figure(layout="constrained"))
    model: AbstractModel | None = None
    metadata: dict | None = None


def check_folder(folder: Path, overwrite: bool) -> None:
    """Refuses a folder that cannot be written, or that holds earlier results."""
    nearest = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(f"Cannot write to {folder}: {nearest} is not a writable folder.")
    for path in (folder / name for name in FILES):
        if path.is_dir() or (os.path.lexists(path) and not overwrite):
            raise ValueError(f"{path} exists. Choose another --out, or give --overwrite.")


def write_report(report: Report, folder: Path, overwrite: bool) -> None:
    """Writes every file in full before any takes its place."""
    writers: dict[str, Callable[[BinaryIO], object]] = {
        "summary.txt": lambda file: file.write("\n".join([*report.lines, ""]).encode()),
        "results.csv": lambda file: _write_csv(file, report.columns),
        "figure.png": lambda file: report.figure.savefig(file, format="png", dpi=120),
        "model.npz": lambda file: write_model(report.model, file, report.metadata),
    }
    check_folder(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as drafts:
        for name in FILES:
            file = drafts.enter_context(atomic_write(folder / name))
            writers[name](file)
            file.flush()


def _write_csv(file: BinaryIO, columns: dict[str, list[str] | np.ndarray]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_as_text, columns))
    for start in range(0, len(next(iter(columns.values()))), _ROWS_AT_ONCE):
        parts = (_cells(column[start : start + _ROWS_AT_ONCE]) for column in columns.values())
        writer.writerows(zip(*parts, strict=True))
    text.detach()


def _cells(column: list[str] | np.ndarray) -> list:
    if isinstance(column, list):
        suspect = not _SUSPECT.isdisjoint(map(operator.itemgetter(slice(1)), column))
        return list(map(_as_text, column)) if suspect else column
    if column.dtype.kind != "f":
        return column.astype(int).tolist()
    # One format for the whole column takes half the time of one for each cell.
    form = ("%.7g," if column.itemsize <= 4 else "%.15g,") * len(column)
    return (form % tuple(column.tolist())).replace("nan", "").split(",")[:-1]


def _as_text(cell: str) -> str:
    """With an apostrophe before whatever a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell


def first_sequence(data: Sequences) -> np.ndarray:
    """The first column of the first sequence, which is what a figure shows."""
    return np.asarray(data[0] if data.values.ndim == 1 else data[0][:, 0])
