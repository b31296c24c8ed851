"""The linear-quadratic regulator, by value iteration whose horizon doubles at each step.

SciPy's solver would take longer than the rest of an improvement, and wake BLAS threads.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlspi._validation import Array


@dataclass(frozen=True)
class Linear:
    """u = -gain x, its cost x' value x, and the curvature of its Q in u."""

    gain: Array
    value: Array
    curvature: Array


def radius(matrix: Array) -> float:
    """The spectral radius."""
    return float(np.abs(np.linalg.eigvals(matrix)).max())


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
            for _ in range(50):
                moved = np.linalg.solve(eye + reach @ value, np.hstack([loop, reach]))
                change = loop.T @ value @ moved[:, :n]
                value, reach = value + change, reach + loop @ moved[:, n:] @ loop.T
                loop = loop @ moved[:, :n]
                if np.abs(loop).max() < 1e-7:
                    break
            else:
                return None
            value = (value + value.T) / 2 + start * eye
            q = cost + both.T @ value @ both
            np.linalg.cholesky(q[n:, n:])
            gain = np.asarray(np.linalg.solve(q[n:, n:], q[n:, :n]), np.float64)
    except (np.linalg.LinAlgError, FloatingPointError):
        return None
    residual = q[:n, :n] - q[:n, n:] @ gain - value
    exact = np.abs(residual).max() <= 1e-5 * (np.abs(value).max() + start)
    return Linear(gain, value, q[n:, n:]) if exact and np.abs(gain).max() < 1e7 else None
