"""A Kalman filter and a gain about a rest point, as a frequency response.

`jacobian` is that of the change of state in (x, inputs) there, and `loads` how each constant
load enters the actions and then the states.
"""

import numpy as np

from rlspi._riccati import solve_riccati
from rlspi._validation import Array, Complex
from rlspi.policy.frame import Frame

# M, N and T of M u = T r - N y, each of shape (frequency, action, signal).
type Fraction = tuple[Complex, Complex, Complex]


def with_loads(frame: Frame, jacobian: Array, loads: Array) -> Array:
    n, p, _, m = frame.sizes
    a = np.eye(n + p)
    a[:n] += np.hstack([jacobian[:, :n], jacobian[:, n : n + m] @ loads[:m] + loads[m:]])
    return a


def steady_covariance(
    frame: Frame, jacobian: Array, loads: Array, process_noise: Array
) -> Array | None:
    """The Kalman filter's covariance before a reading, once it is steady."""
    n, p, _, _ = frame.sizes
    unit, cost = frame.noise.max(), np.diag(np.r_[np.zeros(n + p), frame.noise])
    cost[: n + p, : n + p] = process_noise
    found = solve_riccati(with_loads(frame, jacobian, loads).T, np.eye(n + p, p), cost / unit, 1.0)
    return None if found is None else unit * found.value


def fraction(
    frame: Frame, gain: Array, jacobian: Array, loads: Array, covariance: Array, delay: Complex
) -> Fraction:
    """Observer and gain as M u = T r - N y, at each value of a step's `delay`, 1 / z.

    `gain` gives the action from (x, loads, the actions' delay buffers, set points), and
    `covariance` is the steady one.
    """
    n, p, _, m = frame.sizes
    kalman = np.linalg.solve(covariance[:p, :p] + np.diag(frame.noise), covariance[:p]).T
    on_estimate, on_buffers, on_target = np.split(
        gain, [n + p, n + p + frame.delayed[m - 1] + 1], 1
    )
    a, b = with_loads(frame, jacobian, loads), jacobian[:, n : n + m]
    kept, q = np.eye(n + p) - kalman @ np.eye(p, n + p), delay[:, None, None]
    through = np.linalg.solve(np.eye(n + p) - q * (kept @ a).T, on_estimate.T[None]).mT
    own = np.eye(m) - through @ (kept[:, :n] @ b) * q ** (frame.system.delays[:m] + 1)
    for j, (first, last) in enumerate(zip(frame.newest[:m], frame.delayed[:m], strict=True)):
        powers = np.vander(delay, last - first + 1, increasing=True)
        # When an action is chosen, the newest entry of its buffer is still the last one.
        powers[:, 0] = delay
        own[..., j] -= powers @ on_buffers[:, first : last + 1].T
    return own, -through @ kalman, on_target + 0 * q
