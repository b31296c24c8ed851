"""A Kalman filter and a gain about a rest point, as a frequency response.

`slope` is the Jacobian of the change of state in (x, inputs) there, and `loads` how each constant
load enters the actions and then the states.
"""

import numpy as np

from rlspi._riccati import solve_riccati
from rlspi._validation import Array, Complex
lazy from rlspi.policy.tracking_law import Frame

# M, N and T of M u = T r - N y, each of shape (frequency, action, signal).
type Fraction = tuple[Complex, Complex, Complex]


def with_loads(frame: Frame, slope: Array, loads: Array) -> Array:
    n, p, _, m = frame.sizes
    a = np.eye(n + p)
    a[:n] += np.hstack([slope[:, :n], slope[:, n : n + m] @ loads[:m] + loads[m:]])
    return a


def steady_spread(frame: Frame, slope: Array, loads: Array, covariance: Array) -> Array | None:
    """The Kalman filter's covariance before a reading, once it is steady."""
    n, p, _, _ = frame.sizes
    unit, cost = frame.noise.max(), np.diag(np.r_[np.zeros(n + p), frame.noise])
    cost[: n + p, : n + p] = covariance
    found = solve_riccati(with_loads(frame, slope, loads).T, np.eye(n + p, p), cost / unit, 1.0)
    return None if found is None else unit * found.value


def fraction(
    frame: Frame, gain: Array, slope: Array, loads: Array, spread: Array, delay: Complex
) -> Fraction:
    """Observer and gain as M u = T r - N y, at each value of a step's `delay`, 1 / z.

    `gain` is on (x, delay lines, change of x, set point), and `spread` is the steady covariance.
    """
    n, p, _, m = frame.sizes
    kalman = np.linalg.solve(spread[:p, :p] + np.diag(frame.noise), spread[:p]).T
    on_state, on_lines, on_change, on_target = np.split(gain, np.cumsum([n, frame.line, n]), 1)
    a, b, delays = with_loads(frame, slope, loads), slope[:, n : n + m], frame.system.delays[:m]
    kept, q = np.eye(n + p) - kalman @ np.eye(p, n + p), delay[:, None, None]
    on_estimate = on_state @ np.eye(n, n + p) + on_change @ (a - np.eye(n + p))[:n]
    through = np.linalg.solve(np.eye(n + p) - q * (kept @ a).T, on_estimate.T[None]).mT
    # When a move is chosen, the newest entry of a delay line is still the last action.
    own = (1 - q) * np.eye(m) - through @ (kept[:, :n] @ b) * q ** (delays + 1)
    own -= on_change @ b * q ** np.maximum(delays, 1)
    for j, (first, last) in enumerate(zip(frame.newest[:m], frame.felt[:m], strict=True)):
        powers = np.vander(delay, last - first + 1, increasing=True)
        powers[:, 0] = delay
        own[..., j] -= powers @ on_lines[:, first : last + 1].T
    return own, -through @ kalman, on_target + 0 * q
