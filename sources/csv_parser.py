"""Parse a CSV file, as people and spreadsheets save it, into column names and numbers.

This file handles spelling: separator, letter case, title, blank rows, decimal commas and clocks.
What the columns mean is decided in landmarks.py, which also adds the file's name to every error.
"""

import csv
import re
from array import array
from collections.abc import Callable
from datetime import date
from itertools import zip_longest

import numpy as np

from sources.files import InputError

HEADER_LINES = 100  # how far down the header may be
MISSING = r"|-|n/?a|#n/a|<na>|none|null"
# 01:02.5, 0:01:02.5 or 2024-05-01 00:01:02.5. A date in any other spelling is passed over.
CLOCK = r"(?:(\d{4}-\d\d-\d\d)[t ]|[^:]{6,20} )?(?:(\d+):)?(\d+):(\d\d(?:\.\d+)?)(?:z|[+-][\d:]+)?"


class NoHeaderError(InputError):
    """No line names the expected columns: another kind of table, or one that lost its header."""


class Table:
    """The header is the first line that `is_header` accepts, split at its commonest separator."""

    def __init__(self, text: str, is_header: Callable[[list[str]], bool], expected: str) -> None:
        if "\0" in text:
            raise NoHeaderError("damaged, or not UTF-8 text; save it as 'CSV UTF-8'")
        self.lines = lines = text.splitlines(keepends=True)
        previous: list[str] = []
        for self.header_line, line in enumerate(lines[:HEADER_LINES], 1):
            self.separator = max(",;\t|", key=line.count)
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=self.separator))
            self.names = cells = [cell.strip(' "') for cell in cells]
            if not is_header(cells) and cells.count("x") + cells.count("X") > 1:
                # DeepLabCut and pandas write "nose" on one line and "x" on the next.
                self.names = list(map(" ".join, zip_longest(previous, cells, fillvalue="")))
            if is_header(self.names):
                return
            previous = cells if any(cells) else previous
        raise NoHeaderError(f"found no header that names {expected}")

    def read_columns(
        self, number_columns: list[int], text_columns: list[int]
    ) -> tuple[np.ndarray, list[str]]:
        """Return (rows, number_columns) with NaN for empty cells, and each row's text, joined.

        A row is as wide as the header, or is a lost frame that stops before `number_columns[0]`.
        """
        numbers = array("d")
        texts = []
        width = len(self.names)
        named_width = max(column for column, name in enumerate(self.names, 1) if name)
        lines = self.lines[self.header_line :]
        rows = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for cells in rows:
                if len(cells) != width:
                    if not "".join(cells).strip() or cells[0].startswith("#"):
                        continue
                    is_lost = len(cells) <= number_columns[0] and "\n" in lines[rows.line_num - 1]
                    if "".join(cells[width:]).strip() or (len(cells) < named_width and not is_lost):
                        raise ValueError(f"has {len(cells)} cells for {named_width} column names")
                    cells += [""] * (width - len(cells))
                try:
                    numbers.extend([float(cells[column]) for column in number_columns])
                except ValueError:
                    if list(map(str.strip, cells)) == self.names:  # two files were joined
                        continue
                    numbers.extend(parse_number(cells[c], self.names[c]) for c in number_columns)
                # pandas writes 11 as 11.0 once the column has an empty cell.
                texts.append(" ".join([cells[c].removesuffix(".0") for c in text_columns]))
        except (csv.Error, ValueError) as error:
            cause = "a stray quote" if isinstance(error, csv.Error) else error
            raise InputError(f"line {self.header_line + rows.line_num}: {cause}") from None
        if not texts:
            raise InputError("has a header but no rows")
        values = np.frombuffer(numbers).reshape(len(texts), -1)
        is_infinite = np.isinf(values).any(axis=0)
        if is_infinite.any():
            name = self.names[number_columns[is_infinite.argmax()]]
            raise InputError(f"{name!r} holds an infinite value; leave a lost point's cells empty")
        return values, texts


def parse_number(cell: str, column_name: str) -> float:
    """Return a number in any spelling, NaN for a missing value, or a clock's time in seconds."""
    text = cell.strip().lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    try:
        return float(text or "nan")
    except ValueError:
        if re.fullmatch(MISSING, text):
            return np.nan
        clock = re.fullmatch(CLOCK, text)
        if not clock:
            raise ValueError(f"{column_name!r} holds {cell[:40]!r}, not a number") from None
    days = (date.fromisoformat(clock[1]) - date(1970, 1, 1)).days if clock[1] else 0
    hours, minutes, seconds = map(float, clock.groups("0")[1:])
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
