"""A log's file, opened by its suffix."""

import csv
import io
import os
import re
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
lazy import zipfile

import numpy as np

from rlspi._extras import require
from rlspi.logs._cells import pd
from rlspi.logs._dialect import MAX_COLUMNS
from rlspi.logs._text import Text

WORKBOOK = re.compile(r"(.*\.xls[xm])(?:#(.+))?", re.IGNORECASE)
# Excel's own limit.
SHEET_ROWS = 2**20
CODECS = frozendict({".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"})


def locate(source: Any) -> tuple[Path, str | None]:
    """The file, and the sheet that is named after a #."""
    book = WORKBOOK.fullmatch(name := os.path.expanduser(source))
    return (Path(book[1]), book[2]) if book else (Path(name), None)


def open_log(source: Any, encoding: str | None) -> Any:
    """The log at this path, as a DataFrame or as `Text`."""
    path, sheet = locate(source)
    path.stat()  # a missing file is an OSError, whatever its suffix
    if not path.is_file():
        raise ValueError("a log must be a regular file")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods"):
        raise ValueError(f"a {suffix} workbook is not read. Save it as .xlsx or .csv")
    try:
        if suffix == ".parquet":
            require("pyarrow", "formats")
            return pd.read_parquet(path)
        if suffix == ".mat":
            return _variables(path)
        cells = _sheet(path, sheet) if suffix in (".xlsx", ".xlsm") else None
        opener = _member(path).open if suffix == ".zip" else None
    except ImportError, MemoryError, PermissionError:
        raise
    except Exception as error:  # each library has many exceptions of its own for a bad file
        raise ValueError(f"it cannot be read as a {suffix} file: {error}") from None
    if cells is not None:
        return Text(lambda: io.StringIO(cells, newline=None))
    opener = opener or partial(import_module(CODECS.get(suffix, "io")).open, path, "rt")
    try:
        # A stray byte in a title or in an unused name is no reason to refuse the numbers.
        return Text(partial(opener, encoding=encoding or "utf-8", errors="replace"))
    except LookupError:
        raise ValueError(f"encoding must name a text encoding, got {encoding!r}") from None


def _member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # macOS adds hidden files of its own
        names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", name)]
    if len(names) != 1:
        raise ValueError(f"it must hold one log, and holds {names!r:.200}. Unpack it")
    return zipfile.Path(path, names[0])


def _sheet(path: Path, name: str | None) -> str:
    """A sheet as text, since it may have a title and units, as any other log may."""
    with path.open("rb") as file:
        book = require("openpyxl", "formats").load_workbook(file, read_only=True, data_only=True)
        found = (s for s in book if (s.title == name if name else s.sheet_state == "visible"))
        if (sheet := next(found, None)) is None:
            raise ValueError(f"there is no sheet {name!r}. The sheets are {book.sheetnames}")
        sheet.reset_dimensions()  # one far cell would pad every row
        rows: list[Any] = []
        for row in sheet.iter_rows(values_only=True):
            used = max((i for i, cell in enumerate(row, 1) if cell is not None), default=0)
            if used > MAX_COLUMNS or len(rows) == SHEET_ROWS:
                raise ValueError(
                    f"row {len(rows) + 1:,} passes the limit of {MAX_COLUMNS:,} columns and "
                    f"{SHEET_ROWS:,} rows"
                )
            rows.append(row[:used])
    text, width = io.StringIO(), max(map(len, rows), default=0)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] if row else () for row in rows)
    return text.getvalue().rstrip().replace(" 00:00:00", "") + "\n"  # a date comes with midnight


def _variables(path: Path) -> Any:
    """A damaged file can crash SciPy's reader, so that runs in a process of its own."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("_matlab.py")), str(path)]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, capture_output=True, check=False, env=os.environ | paths)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(last_words or "it is damaged")
    return pd.DataFrame(np.load(io.BytesIO(done.stdout), max_header_size=len(done.stdout)))
