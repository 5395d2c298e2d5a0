"""The cells of a CSV file as people save it. What could be read in two ways is refused.

Work on every row goes through `map` and NumPy. Python looks at single rows only to explain a fault.
"""

import collections
import csv
import itertools
import operator
import re
import unicodedata
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from jaxhmm.cli.options import ReadOptions

if TYPE_CHECKING:
    from _csv import Reader

NUMBER = re.compile(r"[+−-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_DELIMITERS = (",", ";", "\t", "|")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average", re.IGNORECASE)


class Sheet:
    """A file's columns as text.

    Attributes:
        chosen: the names of the columns of data.
        columns: the cells of every column that has a name or holds something.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.options = options
        with path.open(encoding=options.encoding, newline="") as file:
            self._text = file.readlines()[options.skip_rows :]
        if not all(map(str.isascii, self._text)):
            self._text = [unicodedata.normalize("NFC", line) for line in self._text]
        self.delimiter = self._choose_delimiter()
        self._read_rows()
        self._check_header()
        self._check_widths()
        self.chosen = self._choose_columns()
        self._settle_blank_rows()
        self.columns = self._split_columns()

    def line(self, index: int | np.integer) -> int:
        """The number of the line on which a row of data ends."""
        return self._line_of(self._kept[index])

    def refuse(self, index: int | np.integer, problem: str) -> NoReturn:
        raise ValueError(f"line {self.line(index)} {problem}")

    def _reader(self) -> "Reader":
        return csv.reader(self._text, delimiter=self.delimiter, skipinitialspace=True, strict=True)

    def _line_of(self, record: int) -> int:
        reader = self._reader()
        next(itertools.islice(reader, record, None))
        return self.options.skip_rows + reader.line_num

    def _choose_delimiter(self) -> str:
        if self.options.delimiter is not None:
            delimiter = {"tab": "\t", "\\t": "\t"}.get(
                self.options.delimiter, self.options.delimiter
            )
            if len(delimiter) != 1 or delimiter in '"\r\n':
                raise ValueError(f"--delimiter is {delimiter!r}; give one character, or 'tab'.")
            return delimiter
        # The one that splits the most lines into the same number of cells.
        scores = {}
        for delimiter in (each for each in _DELIMITERS if each != self.options.decimal):
            widths = map(len, csv.reader(self._text[:200], delimiter=delimiter))
            common = collections.Counter(width for width in widths if width > 1).most_common(1)
            scores[delimiter] = common[0][1] if common else 0
        best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
        if len(best) > 1 and scores[best[0]]:
            raise ValueError(f"both {best[0]!r} and {best[1]!r} split its lines. Give --delimiter.")
        return best[0]

    def _read_rows(self) -> None:
        reader, options = self._reader(), self.options
        try:
            # As tuples, which the garbage collector stops visiting.
            self._records = records = list(map(tuple, reader))
        except csv.Error as error:
            line = options.skip_rows + reader.line_num
            raise ValueError(f"line {line} is not CSV ({error}). Check its quotes.") from None
        self._widths = np.fromiter(map(len, records), int)
        self._blank = ~np.fromiter(map(bool, map(str.strip, map("".join, records))), bool)
        if np.any(self._blank & (self._widths == 1)):
            # A line of just "" is how a writer says that the one cell of a row is empty.
            reader = self._reader()
            self._blank &= [self._text[reader.line_num - 1].strip() != '""' for _ in reader]
        filled = np.flatnonzero(~self._blank)
        if len(filled) <= options.header:
            raise ValueError("it holds no rows of data.")
        self._header = filled[0]
        self._kept = np.arange(self._header + 1 if options.header else 0, filled[-1] + 1)
        self.names = [cell.strip() for cell in records[self._header]]
        if not options.header:
            self.names = [str(index + 1) for index in range(len(self.names))]
        elif not options.named <= {*self.names}:
            asked = {name.casefold(): name for name in options.named - {*self.names}}
            self.names = [asked.get(name.casefold()) or name for name in self.names]

    def _check_header(self) -> None:
        if self.options.header and all(NUMBER.fullmatch(name) for name in self.names if name):
            line = self._line_of(self._header)
            raise ValueError(
                f"line {line} holds numbers and not names. Give --no-header; the columns are then "
                f"called 1, 2 and so on. If it is a header, add --skip-rows {line} too."
            )
        absent = self.options.named - {*self.names}
        for record in self._kept[:50] if absent and self.options.header else []:
            if absent <= {cell.strip() for cell in self._records[record]}:
                line = self._line_of(record)
                raise ValueError(f"the header is on line {line}. Give --skip-rows {line - 1}.")

    def _check_widths(self) -> None:
        width = len(self.names)
        for index in np.flatnonzero(((self._widths != width) & ~self._blank)[self._kept]):
            row = self._records[self._kept[index]]
            if len(row) < width or "".join(row[width:]).strip():
                remedy = "Mend it, or give --decimal , or --delimiter or --skip-rows as needed."
                if len(row) > width and not any(map(NUMBER.fullmatch, row)):
                    remedy = f"If it is the header, give --skip-rows {self.line(index) - 1}."
                cells = f"{len(row)} cells, but line {self._line_of(self._header)} has {width}"
                self.refuse(index, f"has {cells}. {remedy}")

    def _choose_columns(self) -> list[str]:
        options, listing = self.options, ", ".join(map(repr, self.names[:20]))
        chosen = options.column or options.others(self.names)
        if not options.column and len(chosen) != 1:
            raise ValueError(f"choose among its columns with --column: {listing}.")
        for name in [*chosen, *sorted(options.named)]:
            if self.names.count(name) != 1:
                count = "more than one" if name in self.names else "no"
                numeric = options.header and any(map(NUMBER.fullmatch, self.names))
                remedy = " If they are data, give --no-header." * numeric
                remedy += " If that is several names, give --delimiter." * (len(self.names) == 1)
                if name == options.sequence:
                    remedy += " For one sequence, give --sequence ''."
                raise ValueError(f"it has {count} column {name!r}, among {listing}.{remedy}")
        return chosen

    def _settle_blank_rows(self) -> None:
        blank, choice = self._blank[self._kept], self.options.blank_rows
        if choice is None and len(list(filter(None, self.names))) == len(self.chosen):
            # With no other column to show that a step is there, an empty row could be either.
            doubtful = blank & ((self._widths[self._kept] > 1) | (len(self.names) == 1))
            for index in np.flatnonzero(doubtful):
                title = f" If it ends a title, give --skip-rows {self.line(index)}."
                self.refuse(
                    index,
                    "is empty. Give --blank-rows missing if it is a step with no data, or "
                    f"--blank-rows skip if it is no step.{title * bool(index < 3)}",
                )
        if choice != "missing":
            self._kept = self._kept[~blank]

    def _split_columns(self) -> dict[str, list[str]]:
        for record in np.flatnonzero(self._blank):
            self._records[record] = ("",) * len(self.names)
        rows, columns = list(map(self._records.__getitem__, self._kept.tolist())), {}
        for index, name in enumerate(self.names):
            cells = list(map(str.strip, map(operator.itemgetter(index), rows)))
            last = cells[-1]
            if name not in self.chosen and _SUMMARY.fullmatch(last) and cells.count(last) == 1:
                self.refuse(-1, f"is a summary ({last!r}) and not a step. Delete it.")
            if name or any(cells):
                columns[unused(name, columns, self.names)] = cells
        return columns


def unused(name: str, taken: Container[str], reserved: Container[str] = ()) -> str:
    """`name`, or if that is taken, the first of name_2, name_3, ... that is free."""
    others = (f"{name}_{count}" for count in itertools.count(2))
    free = (each for each in others if each not in taken and each not in reserved)
    return next(free) if name in taken else name
