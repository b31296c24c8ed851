"""Columns as numbers. A cell that cannot be read becomes NaN, for the caller to report."""

from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi._validation import Array

pd = require("pandas", "logs")

# How programs write that there is no value.
MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none", "nat")
SWITCH = frozendict(true=1.0, false=0.0, on=1.0, off=0.0)


def text(column: Any) -> Any:
    """The cells as strings with no outer blanks, and "" where there is nothing."""
    return column.astype("string").fillna("").str.strip()


def floats(column: Any) -> Array:
    values: Array = column.to_numpy(np.float64, na_value=np.nan)
    return values


def numeric(column: Any, decimal: str) -> Any:
    """The cells as numbers, of which whole ones keep all their digits."""
    if column.dtype.kind in "biuf":
        return column
    cells = text(column).str.lower().str.replace("\u2212", "-")
    # Thousands marks are taken out only where a decimal mark shows them for what they are.
    group = "," if decimal == "." else "."
    mark = f"[{group} '\u00a0\u202f]"
    grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{mark}\d{{3}})+[{decimal}]\d+")
    cells = cells.mask(grouped, cells[grouped].str.replace(mark, "", regex=True))
    cells = cells.mask(cells.str.contains(group, regex=False), "").str.replace(decimal, ".")
    values = pd.to_numeric(cells.astype(object), "coerce", dtype_backend="numpy_nullable")
    # Among readings, OFF is the status of the sensor and not a zero.
    return cells.map(dict(SWITCH)).fillna(values) if values.dropna().isin([0, 1]).all() else values
