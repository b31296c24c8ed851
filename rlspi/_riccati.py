"""The linear-quadratic regulator, by value iteration whose horizon doubles at each step.

SciPy's solver would take longer than the rest of an improvement, and wake BLAS threads.
"""

from dataclasses import dataclass

import numpy as np

from rlspi._ext.doubling import riccati_limit
from rlspi._validation import Array

# The horizon is long enough once the closed loop has shrunk by this factor over it.
SHRUNK = 1e-7
# A solution leaves under this share of itself in the equation, and has gains below this.
RESIDUAL, LARGEST_GAIN = 1e-5, 1e7


@dataclass(frozen=True)
class Linear:
    """u = -gain x, its cost x' value x, and the curvature of its Q in u."""

    gain: Array
    value: Array
    curvature: Array


def solve_riccati(a: Array, b: Array, cost: Array, start: float) -> Linear | None:
    """For x' = a x + b u and the cost (x, u)' cost (x, u); None if the iteration has no limit.

    The iteration starts from the value `start` |x|^2. A positive start leads to the stabilising
    solution even if the cost ignores an unstable mode, and copes with actions that cost nothing.
    """
    n, both = len(a), np.hstack([a, b])
    eye, shifted = np.eye(n), cost + start * both.T @ both
    try:
        with np.errstate(all="raise", under="ignore"):
            solved = np.linalg.solve(shifted[n:, n:], np.hstack([shifted[n:, :n], b.T]))
            loop, reach = a - b @ solved[:, :n], b @ solved[:, n:]
            value = shifted[:n, :n] - shifted[:n, n:] @ solved[:, :n] - start * eye
            if (limit := riccati_limit(loop, reach, value, SHRUNK)) is None:
                return None
            value = (limit + limit.T) / 2 + start * eye
            q = cost + both.T @ value @ both
            np.linalg.cholesky(q[n:, n:])
            gain = np.asarray(np.linalg.solve(q[n:, n:], q[n:, :n]), np.float64)
    except np.linalg.LinAlgError, FloatingPointError:
        return None
    residual = q[:n, :n] - q[:n, n:] @ gain - value
    exact = np.abs(residual).max() <= RESIDUAL * (np.abs(value).max() + start)
    return Linear(gain, value, q[n:, n:]) if exact and np.abs(gain).max() < LARGEST_GAIN else None


def lyapunov(loop: Array, source: Array) -> Array:
    """The sum over t of loop^t source loop'^t, which is infinite unless the loop is stable."""
    limit = riccati_limit(loop.T, 0 * loop, source, SHRUNK)
    return np.full(source.shape, np.inf) if limit is None else limit
