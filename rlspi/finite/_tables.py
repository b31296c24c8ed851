"""Checks and storage of the tables that describe an MDP, a policy or features."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from rlspi._validation import Array, as_floats, check_finite

type Matrix = Any
"""A C-ordered float64 array, or a `csr_array` with 32-bit indices."""
type Mask = NDArray[np.bool_]

MOST_ENTRIES = 2**31 - 1
# Admits single precision, and decimals written to six places.
ROUNDING = 1e-5


def is_sparse(matrix: Any) -> bool:
    """SciPy's test, without its narrowing to a base class that has no attributes."""
    return bool(sparse.issparse(matrix))


def check_size(count: int, what: str) -> None:
    """Refuse what 32-bit indices cannot address."""
    if count >= MOST_ENTRIES:
        raise ValueError(f"{count:,} {what} is too many: the limit is {MOST_ENTRIES - 1:,}")


def as_csr(matrix: Any) -> Matrix:
    """Compressed rows as the kernels read them; this may share memory with `matrix`."""
    rows: Matrix = sparse.csr_array(matrix)
    check_size(rows.nnz, "non-zero entries")
    rows.indices = np.ascontiguousarray(rows.indices, np.int32)
    rows.indptr = np.ascontiguousarray(rows.indptr, np.int32)
    return rows


def as_dense(matrix: Matrix) -> Array:
    """The matrix as an array, which may be `matrix` itself."""
    dense: Array = matrix.toarray(order="C") if is_sparse(matrix) else matrix
    return dense


def compact(matrix: Matrix) -> Matrix:
    """The matrix in whichever storage is quicker to multiply by."""
    size = matrix.shape[0] * matrix.shape[1]
    if size <= 2**13:
        return as_dense(matrix)
    filled = matrix.nnz if is_sparse(matrix) else np.count_nonzero(matrix)
    return as_dense(matrix) if filled > size / 4 else as_csr(matrix)


def copy_table(table: Any, name: str) -> Matrix:
    """A finite copy of a table with one row for each state and action."""
    if not is_sparse(table):
        return check_finite(table, name).reshape(-1, table.shape[-1]).copy()
    check_size(max(*table.shape, table.nnz), f"rows, columns or entries in {name}")
    given = table.tocsr()
    rows: Matrix = sparse.csr_array(
        (as_floats(given.data, name), given.indices, given.indptr), given.shape, copy=True
    )
    rows.check_format()
    rows.sum_duplicates()
    rows.eliminate_zeros()
    try:
        check_finite(rows.data, name)
    except ValueError:
        place = int(np.argmax(np.abs(rows.data)))
        row = np.searchsorted(rows.indptr, place, "right") - 1
        raise ValueError(
            f"{name} holds {rows.data[place]} in row {row}; values must be finite and not overflow"
        ) from None
    return as_csr(rows)


def scale_rows(matrix: Matrix, factors: NDArray[np.floating[Any]]) -> Matrix:
    """A new matrix, with each row times its factor."""
    if not is_sparse(matrix):
        return matrix * factors[:, None]
    entries = np.repeat(factors, np.diff(matrix.indptr))
    entries *= matrix.data
    return sparse.csr_array((entries, matrix.indices, matrix.indptr), matrix.shape)


def average(table: Matrix, policy: Array) -> Matrix:
    """For each state, the policy's mean of the rows that belong to its actions."""
    states, actions = policy.shape
    if not is_sparse(table):
        return (policy[:, None, :] @ table.reshape(states, actions, -1))[:, 0]
    pairs = np.arange(policy.size + 1, dtype=np.int32)
    choice = sparse.csr_array((policy.ravel(), pairs[:-1], pairs[::actions]), (states, policy.size))
    return as_csr(choice @ table)


def normalised(rows: Matrix, describe: Callable[[int], str]) -> Matrix:
    """Rows of probabilities with their rounding removed; a row that is really off is named."""
    if rows.min() < 0:
        row = int((rows < 0).nonzero()[0][0])
        raise ValueError(f"{describe(row)} include {rows[[row]].min():g}; none may be negative")
    sums = rows @ np.ones(rows.shape[1])
    off = np.abs(sums - 1) > ROUNDING
    if off.any():
        row = int(off.argmax())
        raise ValueError(f"{describe(row)} sum to {sums[row]:.8g}; they must sum to 1")
    return scale_rows(rows, 1 / sums)


def as_indices(array: Array, count: int, name: str) -> NDArray[np.intp]:
    """Whole numbers below `count`."""
    wrong = ~((array >= 0) & (array < count) & (array == np.floor(array)))
    if wrong.any():
        raise ValueError(
            f"{name} must be whole numbers from 0 to {count - 1}, "
            f"got {array.flat[wrong.argmax()]:g} at index {wrong.argmax()}"
        )
    return array.astype(np.intp)


def as_policy(value: object, shape: tuple[int, int], name: str = "policy") -> Array:
    """(S, A) probabilities, from those or from (S,) actions."""
    array = as_floats(value, name)
    if array.shape == shape[:1]:
        policy = np.zeros(shape)
        policy[np.arange(shape[0]), as_indices(array, shape[1], f"the actions in {name}")] = 1
        return policy
    if array.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape}, for probabilities, or {shape[:1]}, for actions; "
            f"got {array.shape}"
        )
    probabilities: Array = normalised(
        check_finite(array, name), lambda state: f"the probabilities of {name} in state {state}"
    )
    return probabilities


def as_discount(value: object) -> float:
    """A number in [0, 1)."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"discount must be a number, got {value!r:.80}")
    if not 0 <= float(value) < 1:
        raise ValueError(f"discount must be at least 0 and below 1, such as 0.99; got {value}")
    return float(value)


def listed(indices: NDArray[Any], most: int = 10) -> str:
    """The first few indices, for a message."""
    more = f" and {len(indices) - most:,} more" if len(indices) > most else ""
    return f"{indices[:most].tolist()}{more}"
