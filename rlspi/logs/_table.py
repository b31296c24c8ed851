"""Chosen columns of one log as numbers, a chunk at a time, with NaN where a value is missing."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import LARGEST, Array
from rlspi.logs import _cells
from rlspi.logs._cells import pd
from rlspi.logs._files import open_log
from rlspi.logs._omissions import Omissions
from rlspi.logs._text import HEADER, Text

CHUNK_CELLS = 2**18


@dataclass
class Chunk:
    """`values` has a row for each wanted column, and `cells` holds those columns as written."""

    values: Array
    cells: Any
    unit: str

    def sound(self) -> NDArray[np.bool_]:
        """Which rows have every value."""
        return np.asarray(~np.isnan(self.values).any(0))

    def place(self, row: int) -> str:
        return f"{self.unit} {self.cells.index[row]}"

    def cell(self, row: int, column: int) -> str:
        return str(_cells.text(self.cells.iloc[row : row + 1, column]).iloc[0])


class Table:
    """One trial's recording, of which `columns` and then `time`, if given, are wanted.

    Attributes:
        labels: The position and name of each, for messages.
        names: The name of each, or its position if it has none.
    """

    def __init__(
        self, source: Any, columns: Sequence[Any], time: Any, encoding: str | None
    ) -> None:
        self._timed = time is not None
        wanted = [*columns, time] if self._timed else list(columns)
        log = source if isinstance(source, pd.DataFrame) else open_log(source, encoding)
        if isinstance(log, Text):
            self._decimal, self._unit = log.dialect.decimal, "line"
            # There may be a title above the names, and units below them.
            names = max(
                log.dialect.headers,
                key=lambda row: (sum(bool(_matches(row, c)) for c in wanted), sum(map(bool, row))),
                default=[],
            )
            names = names + [""] * (log.dialect.width - len(names))
        else:
            self._decimal, self._unit = ".", "row"
            if time is not None and time == log.index.name and time not in log:
                log = log.assign(**{str(time): log.index})
            names = list(log.columns)
        self._places = [_find(names, column) for column in wanted]
        self._log, self._size = log, max(16, CHUNK_CELLS // len(names))
        self.labels = [_label(names, place) for place in self._places]
        self.names = [str(names[place]) or str(place) for place in self._places]
        for i, place in enumerate(self._places):
            if place in self._places[:i]:
                raise ValueError(f"column {self.labels[i]} is asked for twice")

    def chunks(self, omissions: Omissions) -> Iterator[Chunk]:
        """The rows in order. Those that are gaps stay, and are counted in `omissions`."""
        clock = _cells.Clock(self._decimal)
        rows, missing = 0, np.zeros(len(self._places), int)
        for frame in self._frames():
            chunk = Chunk(
                np.empty((len(self._places), len(frame))), frame.iloc[:, self._places], self._unit
            )
            for i, values in enumerate(chunk.values):
                column, timed = chunk.cells.iloc[:, i], self._is_time(i)
                values[:] = clock(column) if timed else _cells.numbers(column, self._decimal)
            if not -LARGEST <= chunk.values.min() <= chunk.values.max() <= LARGEST:
                if isinstance(self._log, Text):
                    chunk = _without_empty_rows(chunk, frame)
                missing += self._count_gaps(chunk, omissions)
            if chunk.values.size:
                rows += chunk.values.shape[1]
                yield chunk
        if isinstance(self._log, Text) and self._log.cut_line:
            omissions.add("cut last line", 1, f"line {self._log.cut_line}")
        if missing.max() > rows / 2:
            raise ValueError(
                f"column {self.labels[missing.argmax()]} has no value in {missing.max():,} of "
                f"{rows:,} rows. Choose another column, or resample the log at this one's rate"
            )

    def _frames(self) -> Iterator[Any]:
        if isinstance(self._log, Text):
            return self._log.chunks(self._size)
        starts = range(0, len(self._log), self._size)
        return (self._log.iloc[start : start + self._size] for start in starts)

    def _is_time(self, i: int) -> bool:
        return self._timed and i == len(self._places) - 1

    def _count_gaps(self, chunk: Chunk, omissions: Omissions) -> NDArray[np.int_]:
        """How many values each column lacks. Any other cell that is no number is an error."""
        bad = ~(np.abs(chunk.values.T) <= LARGEST)
        rows = np.flatnonzero(bad.any(1))
        cells = [_cells.text(column) for _, column in chunk.cells.iloc[rows].items()]
        headers = np.all(
            [c.isin([HEADER, name.strip()]) for c, name in zip(cells, self.names, strict=True)], 0
        )
        missing = np.transpose([_cells.missing(column) for column in cells])
        if len(faults := np.argwhere(bad[rows] & ~missing & ~headers[:, None])):
            row, i = rows[faults[0, 0]], faults[0, 1]
            kind = "a finite number" + (" with a decimal comma" if self._decimal == "," else "")
            if self._is_time(i):
                kind = "a time written like the first: a number, HH:MM:SS or an ISO 8601 date"
            raise ValueError(
                f"{chunk.place(row)} has {chunk.cell(row, i)!r:.60} in column {self.labels[i]}, "
                f"which is not {kind}"
            )
        if headers.any():
            omissions.add("repeated header line", int(headers.sum()), chunk.place(rows[headers][0]))
        if len(holes := np.argwhere(missing)):
            first = f"{chunk.place(rows[holes[0, 0]])}, column {self.labels[holes[0, 1]]}"
            omissions.add("missing value", len(holes), first)
        return np.asarray(missing.sum(0))


def _without_empty_rows(chunk: Chunk, frame: Any) -> Chunk:
    """A line with nothing in any column is spacing, and not a sample that was lost."""
    suspects = np.flatnonzero(np.isnan(chunk.values).all(0))
    cells = _cells.text(pd.Series(frame.iloc[suspects].to_numpy(object).ravel()))
    kept = np.ones(len(frame), bool)
    kept[suspects] = (cells != "").to_numpy(bool).reshape(-1, frame.shape[1]).any(1)
    return Chunk(chunk.values[:, kept], chunk.cells[kept], chunk.unit)


def name_of(source: Any, index: int, count: int) -> str:
    """What to call a source in a message."""
    if isinstance(source, pd.DataFrame):
        return "data" if count == 1 else f"data[{index}]"
    if isinstance(source, (str, os.PathLike)):
        return str(os.fspath(source))
    raise TypeError(
        "data must be a pandas DataFrame, the path of a log or a list of those, "
        f"got {type(source).__name__}"
    )


def _plain(name: Any) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def _matches(names: list[Any], column: Any) -> list[int]:
    """Where `column` is a name: exactly, or but for case and spaces, or but for a unit."""
    exact = [i for i, name in enumerate(names) if name == column != ""]
    if exact or not isinstance(column, str) or not (key := _plain(column)):
        return exact
    plain = [_plain(name) for name in names]
    return [i for i, name in enumerate(plain) if name == key] or [
        i for i, name in enumerate(plain) if name.startswith((f"{key}(", f"{key}["))
    ]


def _find(names: list[Any], column: Any) -> int:
    found = _matches(names, column)
    if len(found) > 1:
        raise ValueError(f"{column!r} names columns {found}; choose one by its position")
    if found:
        return found[0]
    if str(column).isdecimal() and int(column) < len(names):
        return int(column)
    if not any(map(str, names)):
        raise ValueError(
            f"there is no column {column!r}. No header names every column, so give positions, "
            f"from 0 to {len(names) - 1}"
        )
    listed = ", ".join(_label(names, i) for i in range(min(len(names), 100)))
    raise ValueError(f"there is no column {column!r}. The columns are {listed}")


def _label(names: list[Any], place: int) -> str:
    return f"{place} ({names[place]!r:.60})" if names[place] != "" else str(place)
