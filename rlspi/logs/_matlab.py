"""A program that prints the longest real vectors of a MATLAB file, as one NumPy table."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.io import matlab


def matrices(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The real ones in a variable or in its fields, with time down the longer side."""
    if isinstance(value, dict | list):
        for key, field in value.items() if isinstance(value, dict) else enumerate(value):
            if not str(key).startswith("__"):  # MATLAB's own records
                yield from matrices(f"{name}.{key}".lstrip("."), field)
    elif type(value) is np.ndarray and value.dtype.kind in "biuf" and value.ndim in (1, 2):
        yield name, max(np.atleast_2d(value), np.atleast_2d(value).T, key=len)


if __name__ == "__main__":
    if matlab.matfile_version(sys.argv[1], appendmat=False)[0] == 2:
        sys.exit("version 7.3 is not read. In MATLAB, save it again with save(..., '-v7')")
    arrays = dict(matrices("", matlab.loadmat(sys.argv[1], appendmat=False, simplify_cells=True)))
    if not (rows := max(map(len, arrays.values()), default=0)):
        sys.exit("it holds no real vector. Save a table or a timeseries with writetable, as .csv")
    columns: dict[str, Any] = {}
    for name, array in arrays.items():
        names = [f"{name}_{i}" for i in range(array.shape[1])]
        if arrays.keys() & names:
            names = [f"{name}(:,{i + 1})" for i in range(array.shape[1])]
        if len(array) == rows:
            columns |= dict(zip(names if len(names) > 1 else [name], array.T, strict=True))
    table = np.rec.fromarrays(list(columns.values()), names=list(columns))
    np.save(sys.stdout.buffer, table)
