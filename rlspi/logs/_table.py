"""Chosen columns of a DataFrame or a text log, as finite numbers, a chunk at a time."""

from __future__ import annotations

import io
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlspi._validation import LARGEST, Array
from rlspi.logs import _cells
from rlspi.logs._cells import pd
from rlspi.logs._dialect import sniff

CHUNK_CELLS = 2**18
# The table has to start within this many lines and characters.
HEAD_LINES = 500
HEAD_SIZE = 2**18


class _Text(io.TextIOWrapper):
    """A log's text. pandas would end a number at a NUL, which a power cut can leave in a file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.open("rb"), encoding="utf-8-sig", errors="replace")

    def read(self, size: int | None = -1, /) -> str:
        if "\0" in (text := super().read(size)):
            raise ValueError("it holds NUL bytes, so it is damaged or is not UTF-8 text")
        return text


class Table:
    """One trial's recording, of which `columns` and then `time`, if given, are wanted."""

    def __init__(self, source: Any, columns: Sequence[Any], time: Any) -> None:
        self._timed = time is not None
        wanted = [*columns, time] if self._timed else list(columns)
        self._frame, self._decimal = None, "."
        if isinstance(source, pd.DataFrame):
            indexed = time is not None and time == source.index.name and time not in source
            self._frame = source.assign(**{str(time): source.index}) if indexed else source
            self._names = list(self._frame.columns)
        else:
            self._path = Path(source)
            if self._path.exists() and not self._path.is_file():
                raise ValueError("a log must be a regular file")
            with _Text(self._path) as file:
                head = file.read(HEAD_SIZE)
            lines = io.StringIO(head).readlines()
            self._dialect = sniff(lines[: min(HEAD_LINES, len(lines) - (len(head) == HEAD_SIZE))])
            self._decimal = self._dialect.decimal
            # There may be a title above the names, and units below them.
            names = max(
                self._dialect.headers,
                key=lambda row: (sum(bool(_matches(row, c)) for c in wanted), sum(map(bool, row))),
                default=[],
            )
            self._names = names + [""] * (self._dialect.width - len(names))
        self._places = [_find(self._names, column) for column in wanted]
        self.labels = [_label(self._names, place) for place in self._places]
        for i, place in enumerate(self._places):
            if place in self._places[:i]:
                raise ValueError(f"column {self.labels[i]} is asked for twice")

    def __iter__(self) -> Iterator[Array]:
        """Arrays with a row for each wanted column."""
        clock = _cells.Clock(self._decimal)
        for chunk in self._chunks():
            values = np.empty((len(self._places), len(chunk)))
            for i, place in enumerate(self._places):
                column, timed = chunk.iloc[:, place], self._timed and i == len(values) - 1
                values[i] = clock(column) if timed else _cells.numbers(column, self._decimal)
            if not -LARGEST <= values.min() <= values.max() <= LARGEST:
                values = self._without_empty_rows(chunk, values)
            if values.size:
                yield values

    def _chunks(self) -> Iterator[Any]:
        size = max(16, CHUNK_CELLS // len(self._names))
        if self._frame is not None:
            for start in range(0, len(self._frame), size):
                yield self._frame.iloc[start : start + size]
            return
        dialect = self._dialect
        with _Text(self._path) as file:
            for _ in range(dialect.skip):
                file.readline()
            # One spare column catches the rows that are too long, which pandas may cut in silence.
            reader = pd.read_csv(
                file,
                sep=r"\s+" if dialect.separator == " " else dialect.separator,
                decimal=dialect.decimal,
                names=range(dialect.width + 1),
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                chunksize=size,
            )
            while (chunk := self._parse(reader)) is not None:
                chunk.index += dialect.skip + 1
                spare = chunk[dialect.width].dropna()
                if len(spare) and (filled := _cells.text(spare) != "").any():
                    raise self._too_long(filled.idxmax())
                if len(chunk):
                    yield chunk

    def _parse(self, reader: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", pd.errors.ParserWarning)  # the spare column tells
                return next(reader, None)
        except pd.errors.ParserError as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise self._too_long(int(found[1]) + self._dialect.skip) from None
            if found := re.search(r"inside string starting at row (\d+)", str(error)):
                line = int(found[1]) + self._dialect.skip + 1
                raise ValueError(f"line {line} opens a quote that is never closed") from None
            raise
        except OverflowError:
            raise ValueError("it holds a whole number too large for a float") from None

    def _too_long(self, line: int) -> ValueError:
        return ValueError(f"line {line} has more than the table's {self._dialect.width} cells")

    def _without_empty_rows(self, chunk: Any, values: Array) -> Array:
        """Drop a file's empty rows, and report the first bad cell of any other."""
        bad = ~(np.abs(values) <= LARGEST)
        rows = suspects = np.flatnonzero(bad.any(0))
        if self._frame is None:
            cells = pd.Series(chunk.iloc[suspects].to_numpy(object).ravel())
            rows = suspects[(_cells.text(cells) != "").to_numpy(bool).reshape(len(rows), -1).any(1)]
        if not len(rows):
            return np.delete(values, suspects, 1)
        row, i = rows[0], int(np.argmax(bad[:, rows[0]]))
        cell = _cells.text(chunk.iloc[row : row + 1, self._places[i]]).iloc[0]
        place = f"{'line' if self._frame is None else 'row'} {chunk.index[row]}"
        if not cell:
            raise ValueError(
                f"{place} has no value in column {self.labels[i]}. Fill it in, or delete the row "
                "and name the time column, so that no transition spans the gap"
            )
        kind = "a finite number" + (" with a decimal comma" if self._decimal == "," else "")
        if self._timed and i == len(values) - 1:
            kind = "a time written like the first: a number, HH:MM:SS or an ISO 8601 date"
        raise ValueError(
            f"{place} has {cell!r:.60} in column {self.labels[i]}, which is not {kind}"
        )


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
