"""A data file's chosen columns as numbers, in sequences."""

import collections
import contextlib
import csv
import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxhmm.cli.options import ReadOptions
from jaxhmm.cli.sheet import NUMBER, Sheet
from jaxhmm.core.labels import Labels
from jaxhmm.core.sequences import Sequences
from jaxhmm.storage.archive import UNREADABLE

_MISSING_NUMBERS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"}
_TRUTH = {"TRUE": "1", "True": "1", "true": "1", "FALSE": "0", "False": "0", "false": "0"}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


@dataclass
class Table:
    """Columns in the file's order of rows.

    Attributes:
        columns: all that the results repeat, as arrays of numbers or lists of text.
        data, covariates: the chosen columns, by name. Labels have become codes.
        groups: each row's sequence, numbered from 0, from the column `sequence`.
    """

    columns: dict[str, list[str] | np.ndarray]
    data: dict[str, np.ndarray]
    covariates: dict[str, np.ndarray] = field(default_factory=dict)
    sequence: str | None = None
    groups: np.ndarray | None = None
    labels: Labels | None = None

    @property
    def names(self) -> list[str]:
        return list(self.data)

    @property
    def y(self) -> Sequences:
        y = self._in_sequences(self.data)
        return y.with_values(y.values[:, 0]) if len(self.data) == 1 else y

    @property
    def inputs(self) -> Sequences | None:
        return self._in_sequences(self.covariates) if self.covariates else None

    def per_row(self, result: Sequences) -> np.ndarray:
        """A result for each step, in the order of the rows."""
        values = np.asarray(result.values)
        return values if self.groups is None else values[np.argsort(self._order)]

    @property
    def _order(self) -> np.ndarray:
        return np.argsort(np.asarray(self.groups), kind="stable")

    def _in_sequences(self, columns: dict[str, np.ndarray]) -> Sequences:
        values = np.stack(list(columns.values()), 1)
        if self.groups is None:
            return Sequences.packed(values, np.array([len(values)]))
        return Sequences.packed(values[self._order], np.bincount(self.groups))


def read_table(path: Path, options: ReadOptions, labels: Labels | bool = False) -> Table:
    """Reads a CSV or .npy file. With `labels`, the data are labels: those given, or any."""
    try:
        for name, uses in collections.Counter([*options.column, *options.input]).items():
            if uses > 1:
                raise ValueError(f"column {name!r} is chosen twice.")
        if path.suffix.lower() == ".npy":
            return _read_array(path, options, labels)
        return _read_sheet(Sheet(path, options), labels)
    except UnicodeError:
        problem = (
            f"it is not {options.encoding} text. Give --encoding, such as cp1252 or utf-16. If it "
            "is a workbook or an archive, save it as plain CSV."
        )
    except (ValueError, LookupError, csv.Error) as error:
        problem = str(error)
    raise ValueError(f"{path}: {problem}")


def _read_array(path: Path, options: ReadOptions, labels: Labels | bool) -> Table:
    try:
        array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError:
        raise
    except (*UNREADABLE, ValueError) as error:
        raise ValueError(f"it is damaged, or not numbers from numpy.save ({error}).") from None
    if array.ndim not in (1, 2) or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"it must hold numbers of shape (T,) or (T, D), not {array.dtype} of {array.shape}."
        )
    columns = {str(k): part for k, part in enumerate(array.reshape(len(array), -1).T, 1)}
    for name in sorted(options.named - columns.keys()):
        raise ValueError(f"it has no column {name!r}; they are numbered 1 to {len(columns)}.")
    data = {name: columns[name] for name in options.column or options.others(list(columns))}
    if not data:
        raise ValueError("no column is left for the data.")
    table = Table({}, data, {name: columns[name] for name in options.input}, options.sequence)
    if options.sequence is not None:
        table.columns[options.sequence] = keys = columns[options.sequence]
        if np.isnan(keys).any():
            raise ValueError(f"row {np.isnan(keys).argmax() + 1} names no sequence. Fill it in.")
        table.groups = np.unique(keys, return_inverse=True)[1]
    if labels:
        text = {name: [_label(value) for value in part.tolist()] for name, part in data.items()}
        table.data, table.labels = _encode(text, labels)
    return table


def _read_sheet(sheet: Sheet, labels: Labels | bool) -> Table:
    options = sheet.options
    table = Table(dict(sheet.columns), {}, sequence=options.sequence)
    if options.sequence is not None:
        keys = sheet.columns[options.sequence]
        if "" in keys:
            sheet.refuse(keys.index(""), f"has no {options.sequence!r}. Fill it in.")
        table.groups = np.asarray(Labels(keys, sort=False).encode(keys))
    if labels:
        text = {name: _read_labels(sheet, name, labels) for name in sheet.chosen}
        table.data, table.labels = _encode(text, labels)
    else:
        table.data = {name: _read_numbers(sheet, name) for name in sheet.chosen}
        table.columns |= table.data
    for name in options.input:
        table.columns[name] = table.covariates[name] = values = _read_numbers(sheet, name)
        for index in np.flatnonzero(np.isnan(values)):
            sheet.refuse(index, f"has no {name!r}, but a covariate cannot be missing. Fill it in.")
    return table


def _read_numbers(sheet: Sheet, name: str) -> np.ndarray:
    cells, options = sheet.columns[name], sheet.options
    mark, other_mark = ",." if options.decimal == "," else ".,"
    words = _TRUTH | dict.fromkeys(_MISSING_NUMBERS | set(options.missing), "nan")
    figures = list(itertools.filterfalse(words.__contains__, cells))
    if sheet.delimiter == ";" and not options.decimal:
        dotted = [cell for cell in figures if "." in cell]
        if dotted and all(map(_THOUSANDS.fullmatch, dotted)):
            remedy = "Give --decimal . if that is a decimal point, or else remove it."
            sheet.refuse(cells.index(dotted[0]), f"has {dotted[0]}, perhaps in thousands. {remedy}")
    # Of what holds only these characters, `float` takes just what NUMBER does.
    if not re.search(f"[^\\deE{mark}+−-]", "".join(figures)):
        with contextlib.suppress(ValueError):
            return _to_floats(list(map(words.get, cells, cells)))  # pyright: ignore[reportArgumentType]
    cell = next(cell for cell in figures if other_mark in cell or not NUMBER.fullmatch(cell))
    index = cells.index(cell)
    remedy = f"Write it plainly, or give --missing {cell[:40]!r} if it marks a gap."
    if NUMBER.fullmatch(cell):
        remedy = f"Remove a mark of thousands; for a decimal mark, give --decimal {other_mark}"
    elif cell == name:
        remedy = "It repeats the header: delete the line."
    elif not any(cells[:index]):
        remedy += f" If it is the header, give --skip-rows {sheet.line(index) - 1}."
    sheet.refuse(index, f"has {cell[:40]!r} for {name!r}, not a number. {remedy}")


def _to_floats(cells: list[str]) -> np.ndarray:
    return np.array(" ".join(cells).replace(",", ".").replace("−", "-").split(" "), float)


def _read_labels(sheet: Sheet, name: str, known: Labels | bool) -> list[str | None]:
    cells, options = sheet.columns[name], sheet.options
    counts, missing = collections.Counter(cells), {"", *options.missing}
    if options.header and name in counts:
        remedy = "If the file has no header, give --no-header; or else rename the column."
        sheet.refuse(cells.index(name), f"repeats the header {name!r}. {remedy}")
    for cell in (cell for cell in counts if cell not in missing):
        if isinstance(known, Labels):
            if cell not in known.names:
                remedy = f"If it marks a missing value, give --missing {cell[:40]!r}."
                sheet.refuse(cells.index(cell), f"has a label that the model lacks. {remedy}")
        elif cell in _MISSING_NUMBERS and not options.missing:
            remedy = f"Give --missing {cell!r} if it marks a gap, or --missing '' if a label."
            sheet.refuse(cells.index(cell), f"has {cell!r}. {remedy}")
    if known is True and options.header and not options.column and counts[cells[0]] == 1:
        remedy = f"If so give --skip-rows {sheet.line(0) - 1}, or else --column {name!r}."
        sheet.refuse(0, f"could be the header, since {cells[0]!r} comes only once. {remedy}")
    return [None if cell in missing else cell for cell in cells]


def _label(value: float) -> str | None:
    return f"{value:.15g}" if value == value else None


def _encode(columns: dict[str, list], labels: Labels | bool) -> tuple[dict, Labels]:
    if not isinstance(labels, Labels):
        names = sorted(set().union(*columns.values()) - {None}, key=_natural_order)
        labels = Labels(names, sort=False)
    return {name: labels.encode(cells) for name, cells in columns.items()}, labels


def _natural_order(label: str) -> tuple[float, str]:
    return _to_floats([label])[0] if NUMBER.fullmatch(label) else np.inf, label
