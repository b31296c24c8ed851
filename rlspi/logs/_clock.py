"""A log's time, however it is written, as a count."""

import re
from typing import Any

import numpy as np

from rlspi._validation import Array
from rlspi.logs._cells import floats, numeric, pd, text
from rlspi.logs._units import DAY, HOUR, Unit, unit_of_counts

DATE = r"\d{1,4}(?:[-/.]\d\d?[-/.]|[-/. ][a-z]{3,9}[-/. ])\d{1,4}|[a-z]{3,9}\.? \d\d?,? \d{4}"
TIME = r"(?:(\d{1,6}):)?(\d\d?):(\d\d(?:[.,]\d+)?)\s?([ap]m)?"
ISO = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:[\d:.,]+ ?(?:Z|UTC|[-+][\d:]+)?)?"
DATE_ORDERS = {"dayfirst": True}, {"dayfirst": False}, {"yearfirst": True}
# How a column is written shows in this many rows.
SAMPLE = 100


def _is_written(column: Any, pattern: str) -> bool:
    cells = [] if column.dtype.kind in "biuf" else column.dropna().head(SAMPLE).astype(str)
    votes = [re.fullmatch(pattern, c.strip(), re.I) for c in cells if re.search(r"\d", c)]
    return 2 * votes.count(None) < len(votes)


class Clock:
    """Reads the column at `place` from chunk to chunk, as the `first` of them shows it written.

    A column of dates is joined to the nearest one of times of day, whichever of them was named.
    """

    def __init__(self, first: Any, place: int, decimal: str, headings: list[str]) -> None:
        self._places, self._decimal, self._headings = [place], decimal, headings
        near = sorted(range(first.shape[1]), key=lambda i: abs(i - place))
        for own, other, at in ((TIME, DATE, 0), (DATE, TIME, 1)):
            if _is_written(first.iloc[:, place], own):
                full = (i for i in near if 2 * first.iloc[:, i].count() > len(first))
                self._places[at:at] = [i for i in full if _is_written(first.iloc[:, i], other)][:1]
        column, self._read = self._column(first), self._counts
        if column.dtype.kind == "m":
            self._read = lambda column: floats(column / pd.Timedelta(seconds=1))
        elif column.dtype.kind == "M" or _is_written(column, ISO):
            self._read = self._instants
        elif _is_written(column, f".*:.*|{DATE}"):
            self._read = self._clock_times
        self._unit = None if self._read == self._counts else Unit((1.0,))
        # Times count from one in the log, since a float cannot hold nanoseconds since 1970.
        self._origin: Any = None
        self._last, self._date, self._day, self._period = np.empty(0), "", 0.0, 0

    def __call__(self, frame: Any) -> Array:
        return self._read(self._column(frame))

    def unit(self, step: float) -> Unit:
        """That of the counts so far, whose usual step is `step`."""
        return self._unit or unit_of_counts(self._headings, float(self._origin), step)

    def _column(self, frame: Any) -> Any:
        first, *rest = (frame.iloc[:, place] for place in self._places)
        if not rest:
            return first
        return (text(first) + " " + text(rest[0])).mask(first.isna() | rest[0].isna())

    def _settle_origin(self, column: Any) -> bool:
        if self._origin is None and len(known := column.dropna().head(SAMPLE)):
            self._origin = known.sort_values().iloc[len(known) // 2]
        return self._origin is not None

    def _counts(self, column: Any) -> Array:
        column = numeric(column, self._decimal)
        if not self._settle_origin(column) or not 2**53 < self._origin < 2**63:
            return floats(column)
        return floats(
            column.astype("Int64" if column.dtype.kind == "u" else column.dtype) - int(self._origin)
        )

    def _instants(self, column: Any) -> Array:
        if column.dtype.kind != "M":
            column = text(column).str.replace(",", ".").str.removesuffix(" UTC")
        instants = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
        if not self._settle_origin(instants):
            return np.full(len(column), np.nan)
        return floats((instants - self._origin) / pd.Timedelta(seconds=1))

    def _clock_times(self, column: Any) -> Array:
        cells = text(column).str.lower().str.replace(f"^({DATE})$", r"\1 0:00:00", regex=True)
        parts = cells.str.extract(f"^(?:(.{{6,20}}?)[ t])??{TIME}$")
        known = parts[3].notna().to_numpy(bool)
        date, *fields, half = (text(part[known]) for _, part in parts.items())
        hours, minutes, seconds = (
            floats(field.mask(field == "").str.replace(",", ".").astype("Float64"))
            for field in fields
        )
        is_short, has_half = np.isnan(hours), (half != "").to_numpy(bool)
        has_date, is_whole = (date != "").to_numpy(bool), (fields[2].str.len() == 2).to_numpy(bool)
        counts = HOUR * np.nan_to_num(hours) + 60 * minutes + seconds
        # Of two fields, the first is hours beside a date or AM, and minutes before a fraction.
        counts[is_short & is_whole & (has_half | has_date)] *= 60
        counts = np.where(has_half, counts % (DAY / 2) + DAY / 2 * floats(half == "pm"), counts)
        times = np.full(len(column), np.nan)
        if has_date.any():
            times[known] = counts + DAY * self._days(date.to_numpy(object))
        elif known.any():
            if has_half.any() or not is_short.all():
                self._period, self._unit = DAY, Unit((1.0,))
            elif not is_whole.all():
                self._period, self._unit = HOUR, Unit((1.0,))
            elif not self._period:
                self._settle_fields(np.append(self._last, counts), cells[known].iloc[0])
            counts = np.append(self._last, counts)
            counts = np.unwrap(counts, period=self._period) if self._period else counts
            times[known], self._last = counts[len(self._last) :], counts[-1:]
        return times

    def _settle_fields(self, counts: Array, example: str) -> None:
        """Whether 13:05 starts with hours shows in its heading, or in where it turns over."""
        doubt = f"the time {example!r} may be hours and minutes, or minutes and seconds"
        self._unit, steps = Unit((1.0, 60.0), doubt), np.abs(np.diff(counts))
        turn = steps.max() + np.median(steps) if len(steps) else 0
        layout = re.search("h:mm|m:ss", " ".join(self._headings).lower())
        for name, period, seconds in (("h:mm", DAY // 60, 60.0), ("m:ss", HOUR, 1.0)):
            if layout[0] == name if layout else turn == period > counts.max():
                self._period, self._unit = period, Unit((seconds,))

    def _days(self, dates: Any) -> Array:
        """Days since the first row. A wrong order of day and month makes the dates leap."""
        dates = np.append(self._date or dates[0], dates.astype(str))
        changes = np.append(True, dates[1:] != dates[:-1])
        readings = (
            pd.to_datetime(dates[changes], format="mixed", errors="coerce", **order)
            for order in DATE_ORDERS
        )
        # A date that cannot be read is a gap: it stands for a leap that no wrong order makes.
        leaps = [np.nan_to_num(np.diff(r) / np.timedelta64(1, "D"), nan=1e5) for r in readings]
        least = min(leaps, key=lambda days: np.abs(days).sum())
        days: Array = np.cumsum([self._day, *least])[np.cumsum(changes)[1:] - 1]
        self._date, self._day = dates[-1], days[-1]
        return days
