"""The linear parts of a tracking law. `slope` is a Jacobian of the change of state in (x, inputs).

The gain acts in velocity form: on the errors, on the change of state if the action stays, and on
the moves that are still in their dead time. All are 0 at rest on the set point, so no error in the
gain causes an offset, and clipping its move is both the rate limit and the anti-windup.
"""

import numpy as np

from rlspi._riccati import solve_riccati
from rlspi._validation import Array, Indices
from rlspi.policy.tracking_law import OPEN, Frame

# Hidden motion costs this share of an error, so that the Riccati equation sees every mode.
LEAST_COST = 1e-6
# Loads that no action could mimic wander by this share of the others' drift.
STATE_DRIFT = 0.03
# The states wander by at least this share of the noise's variance, so that a Kalman gain exists.
LEAST_WANDER = 1e-6
# A set point cannot mend an output that it moves by less than this many half-widths for each one.
LEAST_SLOPE = 0.05


def velocity_signals(frame: Frame) -> Array:
    """The map to the velocity form's state from (1, x, delay lines, change of x, set point)."""
    n, _, k, m = frame.sizes
    x, line, change, target = np.split(
        np.eye(1 + 2 * n + frame.line + k)[1:], np.cumsum([n, frame.line, n])
    )
    waiting = [
        line[i] - line[i + 1] for j in range(m) for i in range(frame.newest[j] + 1, frame.felt[j])
    ]
    return np.vstack([x[:k] - target, change, *waiting])


def velocity_gain(frame: Frame, slope: Array, errors: Array, moves: Array) -> Array | None:
    """The LQR's move for each of those signals, under these weights; None if there is none.

    A dead time that all actions share needs no states: the gain acts on the signals as they will
    be.
    """
    (n, _, k, m), delays = frame.sizes, frame.system.delays[: frame.task.n_actions]
    shared = max(int(delays.min()) - 1, 0)
    both = _velocity_form(slope, k, delays - shared)
    size = len(both)
    cost = np.diag(np.r_[errors, np.full(size - k, LEAST_COST * errors.min()), moves])
    found = solve_riccati(both[:, :size], both[:, size:], cost, float(errors.min()))
    if found is None:
        return None
    whole = _velocity_form(slope, k, delays)[:, :-m]
    ages = np.concatenate([np.arange(1, delay) for delay in delays])
    gain = np.zeros((m, len(whole)))
    gain[:, np.r_[: k + n, k + n + np.flatnonzero(ages > shared)]] = -found.gain
    for _ in range(shared):
        gain = gain @ whole
    return gain


def _velocity_form(slope: Array, k: int, delays: Indices) -> Array:
    """The map to its next state from this one and the moves."""
    n, m = len(slope), len(delays)
    size = k + n + int(np.maximum(delays - 1, 0).sum())
    eye, both = np.eye(size + m), np.zeros((size, size + m))
    change, arriving, row = eye[k : k + n].copy(), np.zeros((n, size + m)), k + n
    for j, delay in enumerate(delays):
        chain = eye[[size + j, *range(row, row + delay - 1)]]
        both[row : row + len(chain) - 1], row = chain[:-1], row + len(chain) - 1
        (arriving if delay else change)[:] += np.outer(slope[:, n + j], chain[-1])
    both[:k] = eye[:k] + change[:k]
    both[k : k + n] = change + slope[:, :n] @ change + arriving
    return both


def load_directions(frame: Frame, slope: Array) -> Array:
    """One load for each output: on the actions, as far as those can explain an offset."""
    n, p, _, m = frame.sizes
    unexplained = np.linalg.svd(slope[:, p:n])[0][:, n - p :] if n > p else np.eye(n)
    left, sizes, right = np.linalg.svd(unexplained.T @ slope[:, n : n + m])
    loads = np.zeros((m + n, p))
    loads[:m, : len(sizes)] = right[: len(sizes)].T
    loads[m:, m:] = STATE_DRIFT * unexplained @ left[:, m:]
    return loads


def wander(frame: Frame, effects: Array, drift: float, steps: float) -> Array:
    """The process noise that an observer assumes: loads that drift by that much in a step.

    They also jitter, by `steps` times as much. The observer then follows the state at once, and the
    loads over that many steps, as the reset of a PID does. `effects` are the loads' on the states.
    The noise that the data shows is left out, as the filter for it has poor margins.
    """
    n, p, _, _ = frame.sizes
    noise = np.diag(np.r_[np.full(n, LEAST_WANDER * frame.noise.min()), np.full(p, drift**2)])
    noise[:n, :n] += (steps * drift) ** 2 * effects @ effects.T
    return noise


def steady_bounds(frame: Frame, slope: Array) -> tuple[Indices, Array, Array]:
    """`steady_of`, `steady_drift` and `steady_slope` of a `TrackingLaw`.

    One set point with a limit of its own is just clipped, and one action just saturates. Spare
    actions may take over from a saturated one, so they do not bound the set point.
    """
    n, p, k, m = frame.sizes
    equations = np.vstack([slope[:, : n + m], np.eye(k, n + m)])
    solution = np.linalg.pinv(equations)[np.r_[:p, n : n + m]]
    half = frame.half_width[: p + m]
    is_bounded = np.r_[(np.abs(frame.limits) < OPEN).any(0), np.full(m, m == k > 1)]
    is_bounded[0] &= k > 1
    is_moved = np.abs(solution[:, n:] * half[:k]).max(1) > LEAST_SLOPE * half
    chosen = np.flatnonzero(is_bounded & is_moved)
    return chosen, -solution[chosen, :n], solution[chosen, n:]
