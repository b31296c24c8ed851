"""Columns as numbers. A cell that cannot be read becomes NaN, for the caller to report."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlspi._extras import require
from rlspi._validation import Array

pd = require("pandas", "logs")

DAY = 86_400
# A float holds every whole number up to this one.
EXACT = 2**53
SECOND = np.timedelta64(1, "s")
# How programs write that there is no value.
MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "nat")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
CLOCK = (
    r"(?i)^(?:(?P<date>.{6,20}?)[ T])??(?:(?P<hours>\d{1,6}):)?(?P<minutes>\d\d?):"
    r"(?P<seconds>\d\d(?:\.\d+)?)\s?(?P<half>[ap]m)?$"
)


def text(column: Any) -> Any:
    """The cells as strings with no outer blanks, and "" where there is nothing."""
    return column.astype("string").fillna("").str.strip()


def missing(column: Any) -> NDArray[np.bool_]:
    return np.asarray(text(column).str.lower().isin(MISSING), bool)


def numbers(column: Any, decimal: str) -> Array:
    """The cells as floats. True and False count as 1 and 0."""
    values: Array = _numeric(column, decimal).to_numpy(np.float64, na_value=np.nan)
    return values


def _numeric(column: Any, decimal: str) -> Any:
    if column.dtype.kind not in "biuf":
        cells = text(column).str.lower().str.replace("\u2212", "-")
        # Thousands marks are taken out only where a decimal mark shows them for what they are.
        group = "," if decimal == "." else "."
        mark = f"[{group} '\u00a0\u202f]"
        grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{mark}\d{{3}})+[{decimal}]\d+")
        cells = cells.mask(grouped, cells[grouped].str.replace(mark, "", regex=True))
        cells = cells.mask(cells.str.contains(group, regex=False), "").str.replace(decimal, ".")
        cells = cells.replace({"true": "1", "false": "0"})
        column = pd.to_numeric(cells.astype(object), "coerce", dtype_backend="numpy_nullable")
    return column


def _first(column: Any) -> str:
    """The first cell that holds a value, or "" if none does."""
    cells = (str(cell).strip() for cell in column.dropna())
    return next((cell for cell in cells if cell.lower() not in MISSING), "")


class Clock:
    """Reads the chunks of one time column. Its first cell settles how all are written.

    Dates and clock times become seconds, and plain numbers stay in their own unit. Dates and huge
    numbers count from an origin in the log, since a float cannot hold nanoseconds since 1970.
    """

    def __init__(self, decimal: str) -> None:
        self._decimal, self._kind = decimal, ""
        self._origin: Any = None
        self._dates: dict[str, int] = {}

    def __call__(self, column: Any) -> Array:
        if column.dtype.kind == "m":
            return numbers(column.dt.total_seconds(), ".")
        if not self._kind and (first := _first(column)):
            self._kind = "iso" if ISO_DATE.match(first) else "clock" if ":" in first else "number"
        if self._kind == "iso":
            return self._instants(column)
        if self._kind == "clock":
            return self._times_of_day(column)
        return self._counts(_numeric(column, self._decimal))

    def _counts(self, column: Any) -> Array:
        if self._origin is None and len(known := column.dropna()):
            middle = known.iloc[len(known) // 2]
            self._origin = int(middle) if EXACT < abs(float(middle)) < 2**63 else 0
        origin = self._origin or 0
        times = numbers(column, ".") - origin
        if origin and column.dtype.kind in "iu":
            # Where the difference is small enough to be exact as a float, it cannot overflow.
            near = np.abs(times) < EXACT
            times[near] = numbers(column[near].astype("Int64") - origin, ".")
        return times

    def _instants(self, column: Any) -> Array:
        if column.dtype.kind != "M":
            column = text(column).str.replace(",", ".").str.removesuffix(" UTC")
        instants = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
        instants = instants.dt.tz_localize(None).to_numpy()
        # Whole seconds are taken apart, since centuries overflow a count of nanoseconds.
        seconds = instants.astype("datetime64[s]")
        if self._origin is None:
            if not len(known := seconds[~np.isnat(seconds)]):
                return np.full(len(column), np.nan)
            self._origin = known[len(known) // 2]
        times: Array = (seconds - self._origin) / SECOND + (instants - seconds) / SECOND
        return times

    def _times_of_day(self, column: Any) -> Array:
        parts = text(column).str.replace(",", ".").str.extract(CLOCK)
        hours, minutes, seconds = (
            parts[name].astype("Float64").to_numpy(np.float64, copy=True, na_value=np.nan)
            for name in ("hours", "minutes", "seconds")
        )
        half, date = text(parts["half"]).str.lower().to_numpy(str), text(parts["date"])
        # Of two fields, the first is minutes before a fraction, and hours beside a date or AM.
        short = np.isnan(hours) & (parts["seconds"].str.len() == 2).to_numpy(bool, na_value=False)
        if (unsure := short & (half == "") & (date == "").to_numpy(bool)).any():
            raise ValueError(
                f"the time {column[unsure].iloc[0]!r} may be hours and minutes, or minutes and "
                "seconds. Write it as HH:MM:SS, or as a number"
            )
        hours[short], minutes[short], seconds[short] = minutes[short], seconds[short], 0
        hours = np.where(half == "", np.nan_to_num(hours), hours % 12 + 12 * (half == "pm"))
        # 01/02 may be in January or in February, so a new date is a gap, and nothing is guessed.
        codes, dates = pd.factorize(date)
        days = np.array([self._dates.setdefault(day, len(self._dates)) for day in dates])
        times: Array = 1000 * DAY * days[codes] + 3600 * hours + 60 * minutes + seconds
        return times
