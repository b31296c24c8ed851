"""A log's file, opened by its suffix."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlspi._extras import require
from rlspi.logs._cells import pd
from rlspi.logs._text import Text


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
        from scipy.io import loadmat

        return _variables(_load(partial(loadmat, appendmat=False), path))
    if suffix == ".xlsx":
        require("openpyxl", "formats")
        # As text, a sheet may have a title and units, as any other log may.
        sheet = _load(partial(pd.read_excel, header=None, na_filter=False), path)
        cells = sheet.to_csv(header=False, index=False)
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
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # each library has many exceptions of its own for a bad file
        raise ValueError(f"it cannot be read as a {path.suffix} file: {error}") from None


def _variables(saved: dict[str, Any]) -> Any:
    """MATLAB's longest real vectors and matrices as columns, with time along the longer side."""
    arrays = {
        name: value if value.shape[0] >= value.shape[1] else value.T
        for name, value in saved.items()
        if isinstance(value, np.ndarray) and value.ndim == 2 and value.dtype.kind in "biuf"
    }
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
