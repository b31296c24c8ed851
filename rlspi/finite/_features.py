"""The feature matrix Phi, and the paper's Assumption 2: that its columns are independent."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from rlspi._validation import Array, Indices, as_floats
from rlspi.finite._tables import (
    Mask,
    Matrix,
    as_csr,
    as_dense,
    compact,
    copy_table,
    is_sparse,
    listed,
    scale_rows,
)

# The test for dependence holds a dense square matrix of this side.
MOST_OVERLAPPING = 5000


class Features:
    """Phi, with a row for each pair, on the independent columns, each scaled to a peak of 1.

    Terminal states' rows are zero, which is how an evaluation bootstraps zero there.
    """

    def __init__(
        self, given: Any, shape: tuple[int, int], live: Mask, terminal: Mask, solved: bool
    ) -> None:
        """`solved` says that the weights will come from a linear system, which needs full rank."""
        states, actions = self.shape = shape
        self.tabular = given is None
        table = as_csr(sparse.eye_array(states * actions)) if given is None else _read(given, shape)
        self.width: int = table.shape[1]
        table = scale_rows(table, 1.0 - np.repeat(terminal, actions))
        counted = np.repeat(live, actions).astype(np.float64)
        self.disjoint = bool(((table != 0) @ np.ones(self.width)).max() <= 1)
        if self.tabular:
            self.kept, self.scales, self.matrix = np.arange(self.width), np.ones(self.width), table
            self.dropped = self.kept[:0]
            return

        peaks = abs(scale_rows(table, counted)).max(axis=0)
        peaks = as_dense(peaks).ravel()
        self.kept = np.flatnonzero(peaks > 1e-200)
        if not len(self.kept):
            raise ValueError("features are zero in every state that can be reached")
        self.matrix = compact(table[:, self.kept] @ sparse.diags_array(1 / peaks[self.kept]))
        if self.disjoint or len(self.kept) <= MOST_OVERLAPPING:
            independent = self.independent(counted)
            self.kept, self.matrix = self.kept[independent], self.matrix[:, independent]
        elif solved:
            raise ValueError(
                f"{len(self.kept):,} overlapping features is too many to solve for: the limit is "
                f'{MOST_OVERLAPPING:,}. "sarsa" has no limit'
            )
        store: Any = as_csr if is_sparse(self.matrix) else np.ascontiguousarray
        self.matrix, self.scales = store(self.matrix), peaks[self.kept]
        self.dropped = np.setdiff1d(np.arange(self.width), self.kept)
        if len(self.dropped):
            warnings.warn(
                f"dropped the feature columns {listed(self.dropped)}, which depend linearly on the "
                "others in the live states (Assumption 2); their weights are zero",
                stacklevel=4,
            )

    def independent(self, mass: Array) -> Indices:
        """A largest set of columns that are independent on pairs weighted by `mass`."""
        squares = (self.matrix * self.matrix).T @ mass
        seen = np.flatnonzero(squares > 1e-250)
        if self.disjoint or not len(seen):
            return seen
        columns = self.matrix[:, seen]
        gram, norms = as_dense(columns.T @ scale_rows(columns, mass)), np.sqrt(squares[seen])
        gram = gram / norms / norms[:, None]
        # Among equals the first column is kept.
        np.fill_diagonal(gram, 1)
        _, order, rank, _ = lapack.dpstrf(gram, tol=1e-12)
        return np.sort(seen[order[:rank] - 1])

    def q(self, weights: Array) -> Array:
        """Phi w, shape (S, A)."""
        q: Array = (self.matrix @ weights).reshape(self.shape)
        return q

    def zeros(self) -> Array:
        """Weights to start from."""
        return np.zeros(len(self.kept))

    def restore(self, weights: Array) -> Array:
        """The weights of the columns as they were given."""
        full = np.zeros(self.width)
        full[self.kept] = weights / self.scales
        return full


def _read(given: Any, shape: tuple[int, int]) -> Matrix:
    states, actions = shape
    table = given if is_sparse(given) else as_floats(given, "features")
    expected = (states * actions,) if is_sparse(given) else shape
    if table.shape[:-1] != expected or not table.shape[-1]:
        raise ValueError(
            f"features must have shape ({states}, {actions}, k), or be sparse with shape "
            f"({states * actions}, k); got {table.shape}. For features x of the state alone, give "
            f'each action a copy: np.einsum("sk,ab->sabk", x, np.eye({actions}))'
            f".reshape({states}, {actions}, -1)"
        )
    return copy_table(table, "features")
