"""Chosen columns of one log as numbers, a chunk at a time, with NaN where a value is missing."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from rlspi._validation import LARGEST, Array
from rlspi.logs._cells import MISSING, floats, numeric, pd, text
from rlspi.logs._clock import Clock
from rlspi.logs._files import open_log
from rlspi.logs._names import find, label, matches
from rlspi.logs._omissions import Omissions
from rlspi.logs._text import HEADER, Text
from rlspi.logs._units import BRACKETS, stated

CHUNK_CELLS = 2**18
# A row of values for each wanted column, and the numbers that `Table.place` takes.
type Chunk = tuple[Array, Any]


class Table:
    """One trial's recording, of which `columns` and then `time`, if given, are wanted.

    Attributes:
        labels: The position and name of each, for messages.
        names: The name of each, or its position if it has none.
        clock: What reads the time, from the first chunk on.
    """

    def __init__(
        self, source: Any, columns: Sequence[Any], time: Any, encoding: str | None
    ) -> None:
        log = source if isinstance(source, pd.DataFrame) else open_log(source, encoding)
        self._decimal, headers = ".", list[list[str]]()
        if isinstance(log, Text):
            # There may be a title above the names, and units below them.
            self._decimal, width = log.dialect.decimal, log.dialect.width
            headers = [row + [""] * (width - len(row)) for row in log.dialect.headers or [[]]]
            found = [sum(bool(matches(row, c)) for c in [*columns, time]) for row in headers]
            names = max(zip(found, headers, strict=True), key=lambda f: (f[0], -f[1].count("")))[1]
        else:
            log = log if time is None or matches(list(log), time) else _with_index(log)
            names = list(log)
        self._places = [find(names, column) for column in columns]
        self._headings: list[str] = []
        if time is not None:
            # A unit that the header lacks may be given with the name.
            given = not matches(names, time) and BRACKETS.search(str(time))
            self._places.append(at := find(names, time[: given.start()] if given else time))
            below = headers[headers.index(names) + 1 :] if names in headers else []
            units = [f"({row[at].strip('()[]')})" for row in below if row[at]]
            units.sort(key=lambda unit: not stated(unit))
            self._headings = [*([time] if given else []), str(names[at]), *units]
        self._log, self._size = log, max(16, CHUNK_CELLS // len(names))
        self.labels = [label(names, place) for place in self._places]
        self.names = [str(names[place]) or str(place) for place in self._places]
        self.clock: Clock | None = None
        for i, place in enumerate(self._places):
            if place in self._places[:i]:
                raise ValueError(f"column {self.labels[i]} is asked for twice")

    def place(self, row: int) -> str:
        return f"line {row}" if isinstance(self._log, Text) else f"row {self._log.index[row]}"

    def chunks(self, omissions: Omissions) -> Iterator[Chunk]:
        """The rows, oldest first. Those that are gaps stay, and are counted in `omissions`."""
        chunks = self._as_written(omissions)
        if first := next(chunks, None):
            steps, chunks = np.diff(first[0][-1]), chain([first], chunks)
            is_reversed = self.clock and np.count_nonzero(steps < 0) > np.count_nonzero(steps > 0)
            yield from self._reversed(chunks) if is_reversed else chunks

    def _reversed(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """By way of a file, so that memory does not grow with the log."""
        with tempfile.TemporaryFile() as file:
            for chunk in chunks:
                file.write(np.vstack(chunk).T.tobytes())
            width = len(self._places) + 1
            size = self._size * width * 8
            for end in range(file.tell(), 0, -size):
                start = file.seek(max(0, end - size))
                block = np.frombuffer(file.read(end - start)).reshape(-1, width)[::-1].T
                yield block[:-1].copy(), block[-1].astype(int)

    def _as_written(self, omissions: Omissions) -> Iterator[Chunk]:
        log, count, lacking = self._log, 0, np.zeros(len(self._places), int)
        is_text = isinstance(log, Text)
        for frame in log.chunks(self._size, omissions) if is_text else self._slices():
            if self._headings and not self.clock:
                self.clock = Clock(frame, self._places[-1], self._decimal, self._headings)
            values = np.empty((len(self._places), len(frame)))
            for i, place in enumerate(self._places[: len(values) - bool(self.clock)]):
                values[i] = floats(numeric(frame.iloc[:, place], self._decimal))
            if self.clock:
                values[-1] = self.clock(frame)
            if not -LARGEST <= values.min() <= values.max() <= LARGEST:
                if is_text:
                    values, frame = _without_empty_rows(values, frame)
                lacking += self._count_gaps(values, frame, omissions)
            if len(frame):
                count += len(frame)
                yield values, frame.index
        if lacking.max() > count / 2:
            raise ValueError(
                f"column {self.labels[lacking.argmax()]} has no value in {lacking.max():,} of "
                f"{count:,} rows. Choose another column, or resample the log at this one's rate"
                f"\n{omissions}"
            )

    def _slices(self) -> Iterator[Any]:
        rows = self._log.reset_index(drop=True)
        return (rows.iloc[start : start + self._size] for start in range(0, len(rows), self._size))

    def _count_gaps(self, values: Array, frame: Any, omissions: Omissions) -> Any:
        """How many values each column lacks. A number that cannot be read is an error."""
        bad = ~(np.abs(values.T) <= LARGEST)
        rows = np.flatnonzero(bad.any(1))
        cells, bad = frame.iloc[rows, self._places].apply(text), bad[rows]
        headers = ((cells == HEADER) | (cells == [n.strip() for n in self.names])).all(axis=1)
        bad[headers] = False
        flat = text(pd.Series(cells.to_numpy(object)[bad])).str.lower()
        is_missing = flat.isin(MISSING).to_numpy(bool)
        is_word = flat.str.contains(r"^\D*$|[a-z]").to_numpy(bool) & np.isnan(values.T[rows][bad])

        def first(among: Any) -> tuple[str, int, str]:
            row, i = np.argwhere(bad)[among.argmax()]
            return self.place(cells.index[row]), i, f"{cells.iloc[row, i]!r:.60}"

        if not is_word.all():
            place, i, cell = first(~is_word)
            kind = "a finite number" + (" with a decimal comma" if self._decimal == "," else "")
            if self.clock and i == len(values) - 1:
                kind = "a time written like the others: a number, HH:MM:SS or a date"
            raise ValueError(f"{place} has {cell} in column {self.labels[i]}, which is not {kind}")
        if headers.any():
            omissions.add("repeated header line", headers.sum(), self.place(headers.idxmax()))
        for kind, among in (("missing value", is_missing), ("status word", ~is_missing)):
            if among.any():
                place, i, cell = first(among)
                word = "" if among is is_missing else f": {cell}"
                omissions.add(kind, among.sum(), f"{place}, column {self.labels[i]}{word}")
        return bad.sum(0)


def _with_index(log: Any) -> Any:
    """With the levels of its index as the last columns. An unnamed one of times is "time"."""
    levels = map(log.index.get_level_values, range(log.index.nlevels))
    named = {i.name or ("time" if i.dtype.kind in "mMf" else ""): i for i in levels}
    return log.assign(**{str(name): i for name, i in named.items() if name and name not in log})


def _without_empty_rows(values: Array, frame: Any) -> tuple[Array, Any]:
    """A line with nothing in any column is spacing, and not a sample that was lost."""
    suspects = np.flatnonzero(np.isnan(values).all(0))
    cells = text(pd.Series(frame.iloc[suspects].to_numpy(object).ravel()))
    kept = np.ones(len(frame), bool)
    kept[suspects] = (cells != "").to_numpy(bool).reshape(-1, frame.shape[1]).any(1)
    return values[:, kept], frame[kept]
