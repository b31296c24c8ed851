"""A log's file, opened by its suffix."""

import csv
import gzip
import io
import os
import re
import subprocess
import sys
import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi.logs._cells import pd
from rlspi.logs._dialect import MAX_COLUMNS
from rlspi.logs._text import Text

# Excel's own limit.
SHEET_ROWS = 2**20
# A program that prints the real matrices of a MATLAB file. The slashes keep their names from being
# taken for arguments.
READ_MAT = """
import sys
sys.path[:] = sys.argv[2:]
import numpy, scipy.io
saved = scipy.io.loadmat(sys.argv[1], appendmat=False).items()
real = [(k, a) for k, a in saved if type(a) is numpy.ndarray and a.dtype.kind in "biuf"]
numpy.savez(sys.stdout.buffer, **{f"{k}/": a for k, a in real if a.ndim == 2})
"""


def open_log(source: Any, encoding: str | None) -> Any:
    """The log at this path, as a DataFrame or as `Text`."""
    path = Path(os.path.expanduser(source))
    path.stat()  # a missing file is an OSError, whatever its suffix
    if not path.is_file():
        raise ValueError("a log must be a regular file")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        require("pyarrow", "formats")
        return _load(pd.read_parquet, path)
    if suffix == ".mat":
        return _variables(_load(_matrices, path))
    if suffix == ".xlsx":
        require("openpyxl", "formats")
        cells = _load(_sheet, path)
        return Text(lambda: io.StringIO(cells, newline=None))
    opener: Any = gzip.open if suffix == ".gz" else open
    try:
        # A stray byte in a title or in an unused name is no reason to refuse the numbers.
        return Text(partial(opener, path, "rt", encoding=encoding or "utf-8", errors="replace"))
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, got {encoding!r}") from None


# What gzip raises, at any point in a file that is cut or is not what its suffix says.
DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error)


def _load(read: Callable[[str], Any], path: Path) -> Any:
    try:
        return read(str(path))
    except ImportError, MemoryError, PermissionError:
        raise
    except Exception as error:  # each library has many exceptions of its own for a bad file
        raise ValueError(f"it cannot be read as a {path.suffix} file: {error}") from None


def _sheet(path: str) -> str:
    """The first sheet as text, since it may have a title and units, as any other log may."""
    openpyxl = require("openpyxl", "formats")
    with open(path, "rb") as file:
        sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
        sheet.reset_dimensions()  # one far cell would pad every row
        rows: list[Any] = []
        for row in islice(sheet.iter_rows(values_only=True), SHEET_ROWS + 1):
            if any(cell is not None for cell in row[MAX_COLUMNS:]) or len(rows) == SHEET_ROWS:
                raise ValueError(
                    f"row {len(rows) + 1:,} passes the limit of {MAX_COLUMNS:,} columns and "
                    f"{SHEET_ROWS:,} rows"
                )
            used = [i for i, cell in enumerate(row[:MAX_COLUMNS], 1) if cell is not None]
            rows.append(row[: max(used, default=0)])
    while rows and not rows[-1]:
        rows.pop()
    # A formula's error is a missing value.
    text, width = io.StringIO(), max(map(len, rows), default=0)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] if row else () for row in rows)
    return re.sub("|".join(map(re.escape, openpyxl.cell.cell.ERROR_CODES)), "", text.getvalue())


def _matrices(path: str) -> dict[str, Any]:
    """A damaged file can crash SciPy's reader, so that runs in a process of its own."""
    command = [sys.executable, "-c", READ_MAT, path, *sys.path]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(last_words or "it is damaged")
    with np.load(io.BytesIO(done.stdout)) as saved:
        return {name[:-1]: array for name, array in saved.items()}


def _variables(saved: dict[str, Any]) -> Any:
    """MATLAB's longest real vectors and matrices as columns, with time along the longer side."""
    arrays = {name: a if a.shape[0] >= a.shape[1] else a.T for name, a in saved.items()}
    if not arrays:
        raise ValueError("it holds no real vector or matrix. Save a struct with save -struct")
    rows = max(map(len, arrays.values()))
    return pd.DataFrame(
        {
            name if array.shape[1] == 1 else f"{name}_{i}": column
            for name, array in arrays.items()
            if len(array) == rows
            for i, column in enumerate(array.T)
        }
    )
