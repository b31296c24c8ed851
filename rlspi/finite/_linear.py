"""The linear systems of policy evaluation, each solved the way that suits its structure."""

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from rlspi._ext import bellman
from rlspi._validation import Array
from rlspi.finite._tables import Matrix, is_sparse

# Up to this size a dense factorisation is quicker than any iteration.
SMALL = 100


def largest(array: Array) -> float:
    """The largest magnitude."""
    return float(max(array.max(), -array.min()))


def backup(matrix: Matrix, rewards: Array, discount: float, values: Array) -> Array:
    """r + discount P v."""
    out: Array
    if isinstance(matrix, np.ndarray):
        out = rewards + discount * (matrix @ values)
    else:
        out = np.empty(len(rewards))
        bellman.backup(matrix.indptr, matrix.indices, matrix.data, rewards, discount, values, out)
    return out


def identity_minus(matrix: Matrix) -> Matrix:
    """I - M."""
    size = matrix.shape[0]
    return (sparse.eye_array(size, format="csr") if is_sparse(matrix) else np.eye(size)) - matrix


def solve(matrix: Matrix, target: Array, guess: Array | None = None) -> Array:
    """Solve a system to rounding, with no ridge.

    Sparse LU fills in on chains that mix quickly, and those are where BiCGSTAB needs few steps.
    So a large system is factorised only once the iteration has stalled.
    """
    if not is_sparse(matrix):
        return np.asarray(np.linalg.solve(matrix, target), np.float64)
    if len(target) > 1000:
        solution = np.zeros(len(target)) if guess is None else guess
        previous = np.inf
        with np.errstate(all="ignore"):
            while True:
                residual = target - matrix @ solution
                error = largest(residual)
                if not error < previous / 10:
                    break
                if error <= 1e-14 * max(largest(solution), largest(target)):
                    return solution
                step = linalg.bicgstab(matrix, residual / error, rtol=1e-8, maxiter=100)[0]
                solution, previous = solution + error * step, error
    try:
        return np.asarray(linalg.splu(matrix.tocsc()).solve(target), np.float64)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(str(error)) from error


def precision(discount: float) -> float:
    """The Bellman residual, relative to the values, at which an evaluation is exact."""
    return max(4e-15, 1e-11 * (1 - discount))


def sweep(
    chain: Matrix, rewards: Array, discount: float, values: Array, gain: float, rounds: int
) -> tuple[Array, bool]:
    """Iterate v = r + discount P v until the residual falls by `gain`; say if v is then exact.

    The constant part of the error, which decays slowest, is removed in closed form (MacQueen's
    bounds). What is left falls as fast as the chain mixes. A round is up to four sweeps.
    """
    goal, previous = 0.0, np.inf
    for done in range(rounds):
        for _ in range(3 if done else 0):
            values = backup(chain, rewards, discount, values)
        old, values = values, backup(chain, rewards, discount, values)
        change = values - old
        low, high = change.min(), change.max()
        exact = bool(high - low <= precision(discount) * largest(values))
        goal = goal or gain * (high - low)
        if exact or high - low <= goal or (done > 2 and high - low > 0.7 * previous):
            break
        previous = high - low
    if exact:
        values += discount / (1 - discount) * (low + high) / 2
    return values, exact


def chain_values(chain: Matrix, rewards: Array, discount: float, guess: Array) -> Array:
    """The solution of v = r + discount P v, for a stochastic P."""
    if len(rewards) > SMALL:
        guess, exact = sweep(chain, rewards, discount, guess, gain=0, rounds=100)
        if exact:
            return guess
    return solve(identity_minus(discount * chain), rewards, guess)
