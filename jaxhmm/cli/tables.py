"""Data files as people save them. What could be read in two ways is refused, with the remedy."""

import collections
import csv
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import pydantic

from jaxhmm.core.labels import Labels
from jaxhmm.core.sequences import Sequences

_DELIMITERS = (",", ";", "\t", "|")
_MISSING_NUMBERS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"}
_NUMBER = re.compile(r"[+−-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


class Layout(pydantic.BaseModel, extra="forbid", strict=True):
    """How to read a file. Each field is an option of the command line, and a key of [data]."""

    column: list[str] = []
    sequence: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    skip_rows: pydantic.NonNegativeInt = 0
    header: bool = True
    blank_rows: Literal["skip", "missing"] | None = None
    missing: list[str] = []
    encoding: str = "utf-8-sig"


@dataclass
class Table:
    """The chosen columns as numbers, in the file's order, beside all of the file's columns."""

    names: list[str]
    values: np.ndarray  # (rows, columns)
    columns: dict[str, list | np.ndarray]
    groups: np.ndarray | None = None  # each row's sequence, numbered from 0
    sequence: str | None = None  # the column that gave the groups
    labels: Labels | None = None

    @property
    def order(self) -> np.ndarray:
        """The rows, with each sequence's together."""
        rows = np.arange(len(self.values))
        return rows if self.groups is None else np.argsort(self.groups, kind="stable")

    @property
    def sequences(self) -> Sequences:
        lengths = [len(self.values)] if self.groups is None else np.bincount(self.groups)
        values = self.values[self.order]
        return Sequences.packed(values[:, 0] if len(self.names) == 1 else values, np.array(lengths))


def table_of(array: np.ndarray) -> Table:
    """An array of shape (T,) or (T, D), with its columns named from 1."""
    values = array.reshape(len(array), -1)
    names = [str(index + 1) for index in range(values.shape[1])]
    return Table(names, values, {})


def read_table(path: Path, layout: Layout, labels: Labels | bool = False) -> Table:
    """Reads a CSV or .npy file. With `labels`, the cells are labels: those given, or any."""
    try:
        if path.suffix.lower() == ".npy":
            return _read_array(path, layout, labels)
        return _Sheet(path, layout).table(labels)
    except UnicodeError:
        problem = f"it is not {layout.encoding} text. Give --encoding, such as cp1252 or utf-16."
    except (ValueError, LookupError, EOFError, csv.Error) as error:
        problem = str(error)
    raise ValueError(f"{path}: {problem}")


def _read_array(path: Path, layout: Layout, labels: Labels | bool) -> Table:
    array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim not in (1, 2) or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(f"it must hold numbers of shape (T,) or (T, D), not {array.shape}.")
    whole = table_of(np.asarray(array))
    names = layout.column or [name for name in whole.names if name != layout.sequence]
    for name in {*names, layout.sequence} - {*whole.names, None}:
        raise ValueError(f"it has no column {name!r}; they are numbered 1 to {len(whole.names)}.")
    table = Table(names, whole.values[:, [whole.names.index(name) for name in names]], {})
    if layout.sequence is not None:
        table.columns[layout.sequence] = keys = whole.values[:, int(layout.sequence) - 1]
        table.groups = np.unique(keys, return_inverse=True)[1]
    if labels:
        text = [None if value != value else f"{value:.15g}" for value in table.values.flat]
        codes, table.labels = _encode(text, labels)
        table.values = codes.reshape(table.values.shape)
    return table


def _encode(cells: list[str | None], labels: Labels | bool) -> tuple[np.ndarray, Labels]:
    if not isinstance(labels, Labels):
        names = sorted(set(cells) - {None}, key=_natural_order)  # pyright: ignore
        labels = Labels(names, sort=False)
    return labels.encode(cells), labels


def _to_float(cell: str) -> float:
    return float(cell.replace(",", ".").replace("−", "-"))


def _natural_order(label: str) -> tuple[float, str]:
    return _to_float(label) if _NUMBER.fullmatch(label) else np.inf, label


class _Sheet:
    """The cells of a CSV file, with the number of the line that each row ends on."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.layout = layout
        with path.open(encoding=layout.encoding, newline="") as file:
            text = [unicodedata.normalize("NFC", line) for line in file][layout.skip_rows :]
        self.delimiter = self._choose_delimiter(text)
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            # As tuples, which the garbage collector stops visiting.
            rows = [(layout.skip_rows + reader.line_num, tuple(row)) for row in reader]
        except csv.Error as error:
            line = layout.skip_rows + reader.line_num
            raise ValueError(f"line {line} is not CSV ({error}). Check its quotes.") from None
        # A line of just "" is how a writer says that the one cell of a row is empty.
        quoted = {layout.skip_rows + n for n, line in enumerate(text, 1) if line.strip() == '""'}
        self.blank_lines = {line for line, row in rows if not "".join(row).strip()} - quoted
        filled = [index for index, (line, _) in enumerate(rows) if line not in self.blank_lines]
        if len(filled) <= layout.header:
            raise ValueError("it holds no rows of data.")
        self.header_line, first = rows[filled[0]]
        self.names = [cell.strip() for cell in first]
        asked = {name.casefold(): name for name in [*layout.column, layout.sequence or ""]}
        if not {*asked.values()} <= {*self.names, ""}:
            self.names = [asked.get(name.casefold(), name) for name in self.names]
        if not layout.header:
            self.names = [str(index + 1) for index in range(len(first))]
        self.rows = rows[filled[0] + layout.header if layout.header else 0 : filled[-1] + 1]

    def table(self, labels: Labels | bool) -> Table:
        self._check_shape()
        names = self._choose_columns()
        self._settle_blank_rows(names)
        columns: dict[str, Any] = {}
        for index, name in enumerate(self.names):
            cells = [row[index].strip() if index < len(row) else "" for _, row in self.rows]
            if name or any(cells):
                columns[name if name not in columns else f"{name}_{index + 1}"] = cells
        for name, cells in columns.items():
            if name not in names and _SUMMARY.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
                self._refuse(-1, f"is a summary ({cells[-1]!r}) and not a step. Delete it.")
        table = Table(names, np.empty(0), columns, self._groups(columns), self.layout.sequence)
        if labels:
            text = [self._labels(name, columns[name], labels) for name in names]
            codes, table.labels = _encode([cell for cells in text for cell in cells], labels)
            table.values = codes.reshape(len(names), -1).T
        else:
            columns |= {name: self._numbers(name, columns[name]) for name in names}
            table.values = np.stack([columns[name] for name in names], axis=1)
        return table

    def _choose_delimiter(self, text: list[str]) -> str:
        if self.layout.delimiter is not None:
            delimiter = {"tab": "\t", "\\t": "\t"}.get(self.layout.delimiter, self.layout.delimiter)
            if len(delimiter) != 1 or delimiter in '"\r\n':
                raise ValueError(f"--delimiter is {delimiter!r}; give one character, or 'tab'.")
            return delimiter
        # The one that splits the most lines into the same number of cells.
        scores = {}
        for delimiter in (each for each in _DELIMITERS if each != self.layout.decimal):
            widths = [len(row) for row in csv.reader(text[:200], delimiter=delimiter) if row]
            common = collections.Counter(width for width in widths if width > 1).most_common(1)
            scores[delimiter] = common[0][1] if common else 0
        best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and scores[best[0]]:
            raise ValueError(f"both {best[0]!r} and {best[1]!r} split its lines. Give --delimiter.")
        return best[0]

    def _check_shape(self) -> None:
        numeric = all(_NUMBER.fullmatch(name) for name in self.names if name)
        if self.layout.header and numeric:
            raise ValueError(
                f"line {self.header_line} holds numbers and not names. Give --no-header; the "
                "columns are then called 1, 2 and so on. If it is a header, add --skip-rows "
                f"{self.header_line} too."
            )
        absent = {*self.layout.column, self.layout.sequence} - {*self.names, None}
        for line, row in self.rows[:50] if absent else []:
            if absent <= {cell.strip() for cell in row}:
                raise ValueError(f"the header is on line {line}. Give --skip-rows {line - 1}.")
        for index, (line, row) in enumerate(self.rows):
            short = len(row) < len(self.names) and "".join(row).strip()
            if short or (len(row) > len(self.names) and "".join(row[len(self.names) :]).strip()):
                remedy = "Mend it, or give --decimal , or --delimiter or --skip-rows as needed."
                if not any(_NUMBER.fullmatch(cell) for cell in row) and not short:
                    remedy = f"If it is the header, give --skip-rows {line - 1}."
                cells = f"{len(row)} cells, but line {self.header_line} has {len(self.names)}"
                self._refuse(index, f"has {cells}. {remedy}")

    def _choose_columns(self) -> list[str]:
        others = [name for name in self.names if name and name != self.layout.sequence]
        names = self.layout.column or others
        listing = ", ".join(map(repr, self.names[:20]))
        if not self.layout.column and (len(others) != 1 or "" in self.names[:1]):
            raise ValueError(f"choose among its columns with --column: {listing}.")
        for name in [*names, *filter(None, [self.layout.sequence])]:
            if self.names.count(name) != 1:
                count = "more than one" if name in self.names else "no"
                remedy = " If they are data, give --no-header." * bool(_NUMBER.search(listing))
                if name == self.layout.sequence:
                    remedy += " For one sequence, give --sequence ''."
                raise ValueError(f"it has {count} column {name!r}, among {listing}.{remedy}")
        return names

    def _settle_blank_rows(self, names: list[str]) -> None:
        blank = [index for index, (line, _) in enumerate(self.rows) if line in self.blank_lines]
        choice = self.layout.blank_rows
        if choice is None and len(list(filter(None, self.names))) == len(names):
            # With no other column to show that a step is there, an empty row could be either.
            for index in (i for i in blank if len(self.rows[i][1]) > 1 or len(self.names) == 1):
                title = f" If it ends a title, give --skip-rows {self.rows[index][0]}."
                remedy = "--blank-rows missing if it is a step with no data, or --blank-rows skip"
                self._refuse(
                    index, f"is empty. Give {remedy} if it is no step.{title * (index < 3)}"
                )
        if blank and choice != "missing":
            self.rows = [(line, row) for line, row in self.rows if line not in self.blank_lines]

    def _groups(self, columns: dict) -> np.ndarray | None:
        if self.layout.sequence is None:
            return None
        keys = columns[self.layout.sequence]
        if "" in keys:
            self._refuse(keys.index(""), f"has no {self.layout.sequence!r}. Fill it in.")
        return Labels(keys, sort=False).encode(keys)

    def _numbers(self, name: str, cells: list[str]) -> np.ndarray:
        missing = _MISSING_NUMBERS | set(self.layout.missing)
        comma = self.layout.decimal == ","
        number = {"TRUE": 1.0, "True": 1.0, "true": 1.0, "FALSE": 0.0, "False": 0.0, "false": 0.0}
        for cell in dict.fromkeys(cells):
            if cell in missing:
                number[cell] = np.nan
            elif _NUMBER.fullmatch(cell) and (".", ",")[not comma] not in cell:
                number[cell] = _to_float(cell)
            elif cell not in number:
                index = cells.index(cell)
                remedy = f"Write it plainly, or give --missing {cell[:40]!r} if it marks a gap."
                if _NUMBER.fullmatch(cell):
                    remedy = f"If that is a decimal mark, give --decimal {',.'[comma]}"
                elif not any(cells[:index]):
                    remedy += f" If it is the header, give --skip-rows {self.rows[index][0] - 1}."
                self._refuse(index, f"has {cell[:40]!r} for {name!r}, not a number. {remedy}")
        dotted = [cell for cell in number if "." in cell and cell not in missing]
        doubtful = self.delimiter == ";" and not self.layout.decimal
        if doubtful and dotted and all(map(_THOUSANDS.fullmatch, dotted)):
            remedy = "Give --decimal . if that is a decimal point, or else remove it."
            self._refuse(cells.index(dotted[0]), f"has {dotted[0]}, perhaps in thousands. {remedy}")
        return np.array([number[cell] for cell in cells])

    def _labels(self, name: str, cells: list[str], known: Labels | bool) -> list[str | None]:
        counts = collections.Counter(cells)
        missing = {"", *self.layout.missing}
        if self.layout.header and name in counts:
            remedy = "If the file has no header, give --no-header; or else rename the column."
            self._refuse(cells.index(name), f"repeats the header {name!r}. {remedy}")
        for cell in (cell for cell in counts if cell not in missing):
            if isinstance(known, Labels):
                if cell not in known.names:
                    remedy = f"If it marks a missing value, give --missing {cell[:40]!r}."
                    self._refuse(cells.index(cell), f"has a label that the model lacks. {remedy}")
            elif cell in _MISSING_NUMBERS and not self.layout.missing:
                remedy = f"Give --missing {cell!r} if it marks a gap, or --missing '' if a label."
                self._refuse(cells.index(cell), f"has {cell!r}. {remedy}")
        if known is True and not self.layout.column and counts[cells[0]] == 1:
            remedy = f"If so give --skip-rows {self.rows[0][0] - 1}, or else --column {name!r}."
            self._refuse(0, f"could be the header, since {cells[0]!r} comes only once. {remedy}")
        return [None if cell in missing else cell for cell in cells]

    def _refuse(self, index: int, problem: str) -> NoReturn:
        raise ValueError(f"line {self.rows[index][0]} {problem}")
