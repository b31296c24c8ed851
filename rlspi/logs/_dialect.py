"""Where a text log's table starts, and how its cells are written."""

import csv
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from rlspi.logs._cells import SWITCH
from rlspi.logs._clock import DATE

MAX_COLUMNS = 1000
# In order of preference. A space stands for any run of blanks.
SEPARATORS = ";\t|, "
NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
CLOCK = rf"((\d[\d./-]{{5,9}}|{DATE}),?[ T])?\d+:\d\d[\d:.,+-]*( ?[a-z]{{1,3}})?"
VALUE = re.compile("|".join([NUMBER.pattern, CLOCK, DATE, *SWITCH]), re.IGNORECASE)
# 1,234 and 1.234: the mark may be a decimal one, or may group thousands.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Dialect(NamedTuple):
    """`headers` are the rows that may name the columns, and `skip` the lines above the data."""

    separator: str
    decimal: str
    skip: int
    width: int
    headers: list[list[str]]


class _Row(NamedTuple):
    """`line` counts from 0, and `values` are the positions of the numbers and times."""

    line: int
    cells: list[str]
    values: frozenset[int]

    def resembles(self, sound: _Row) -> bool:
        """Whether this is a row of data like `sound`, though perhaps with holes or words in it."""
        starts_alike = len(self.cells) == len(sound.cells) and min(sound.values) in self.values
        return starts_alike or 2 * len(self.values) > sum(map(bool, self.cells))


def sniff(lines: list[str]) -> Dialect:
    """The dialect of a log that starts with these lines."""
    # Without the dates, whose own spaces would count for that separator.
    bare = [re.sub(rf"(?i)({DATE}) (?=\d+:)", "", line) if ":" in line else line for line in lines]
    separator = max(SEPARATORS, key=lambda s: sum(len(row.values) for row in split(bare, s)))
    rows = split(lines, separator)
    patterns = Counter(row.values for row in rows if len(row.values) > 1)
    if not patterns:
        raise ValueError(
            f"no row of numbers is in sight (lines looked at: {len(lines)}). Cells must have "
            "commas, semicolons, tabs, bars or spaces between them"
        )
    usual = max(patterns, key=lambda values: (patterns[values], len(values)))
    first = next(i for i, row in enumerate(rows) if row.values >= usual)
    # A table saved with no names of its own has 0, 1, 2 and so on above its columns.
    labels = [cell for cell in rows[first].cells if cell]
    numbered = len(labels) > 2 and labels == [str(i) for i in range(len(labels))]
    start = first + numbered
    # Rows with holes are data too, so that what is missing gets reported.
    while not numbered and start and rows[start - 1].resembles(rows[first]):
        start -= 1
    data = rows[start:] or rows[first:]
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]
    headers = [_names(row.cells) for row in rows[:start]]
    if separator == " ":  # a name with a space in it would shift all the later ones
        headers = [names for names in headers if len(names) == width]
    headers = [names for names in headers if sum(map(bool, names)) > 1 and len(names) > max(usual)]
    width = max([width, *map(len, headers)])
    if width > MAX_COLUMNS:
        raise ValueError(
            f"its {width:,} columns pass the limit of {MAX_COLUMNS:,}. Each sample must be a row; "
            "if it is, read the columns that matter with pandas and pass the DataFrame"
        )
    skip = rows[start].line if start < len(rows) else len(lines)
    return Dialect(separator, _decimal(data, separator), skip, width, headers)


def split(lines: list[str], separator: str) -> list[_Row]:
    """The rows that are not empty."""
    if separator == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line = [], 0
    with suppress(csv.Error):  # with this separator, a cell is longer than any number could be
        for raw in reader:
            if any(cells := [cell.strip() for cell in raw]):
                values = (i for i, cell in enumerate(cells) if VALUE.fullmatch(cell))
                rows.append(_Row(line, cells, frozenset(values)))
            line = reader.line_num
    return rows


def _names(cells: list[str]) -> list[str]:
    """A header, without the mark that makes it a comment in NumPy's and MATLAB's files."""
    if cells[0] in ("#", "%"):
        return cells[1:]
    return [cells[0].lstrip("#% "), *cells[1:]]


def _decimal(rows: list[_Row], separator: str) -> str:
    """The mark that the numbers show to be the decimal one, or else the separator's usual one."""
    usual, other = ",." if separator == ";" else ".,"
    numbers = [(row.line, cell) for row in rows for cell in row.cells if NUMBER.fullmatch(cell)]
    votes = Counter(
        max(".,", key=cell.rfind)
        for _, cell in numbers
        if 1 in (cell.count("."), cell.count(",")) and not GROUPED.fullmatch(cell)
    )
    if votes:
        return other if votes[other] > votes[usual] else usual
    for line, cell in numbers:
        if other in cell and GROUPED.fullmatch(cell):
            raise ValueError(
                f"{cell!r} in line {line + 1} may be {cell.replace(other, '.')} or "
                f"{cell.replace(other, '')}. Save the log with commas between the cells, decimal "
                "points and no thousands marks"
            )
    return usual
