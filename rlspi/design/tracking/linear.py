"""The linear parts of a tracking law. `slope` is a Jacobian of the change of state in (x, inputs).

The gain acts in velocity form: on the errors, on the change of state if the action stays, and on
the moves that are still in their dead time. All are 0 at rest on the set point, so no error in the
gain causes an offset, and clipping its move is both the rate limit and the anti-windup.
"""

import numpy as np

from rlspi._riccati import solve_riccati
from rlspi._validation import Array, Indices
from rlspi.design.lqr import margins
from rlspi.policy.tracking_law import OPEN, Frame, TrackingLaw

# Hidden motion costs this share of an error, so that the Riccati equation sees every mode.
LEAST_COST = 1e-6
# Loads that no action could mimic wander by this share of the others' drift.
STATE_DRIFT = 0.03
# The states wander by at least this share of the noise's variance, so that a Kalman gain exists.
LEAST_WANDER = 1e-6
# With spare actions some mix of them is free to stay anywhere. This leak makes that mode stable.
LEAK = 1e-9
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
    """The LQR's move for each of those signals, under these weights; None if there is none."""
    (n, _, k, m), size = frame.sizes, frame.n_gains - frame.task.n_actions
    eye, both = np.eye(size + m), np.zeros((size, size + m))
    change, arriving, row = eye[k : k + n].copy(), np.zeros((n, size + m)), k + n
    for j, delay in enumerate(frame.system.delays[:m]):
        chain = eye[[size + j, *range(row, row + delay - 1)]]
        both[row : row + len(chain) - 1], row = chain[:-1], row + len(chain) - 1
        (arriving if delay else change)[:] += np.outer(slope[:, n + j], chain[-1])
    both[:k] = eye[:k] + change[:k]
    both[k : k + n] = change + slope[:, :n] @ change + arriving
    cost = np.diag(np.r_[errors, np.full(size - k, LEAST_COST * errors.min()), moves])
    found = solve_riccati(both[:, :size], both[:, size:], cost, float(errors.min()))
    return None if found is None else -found.gain


def load_directions(frame: Frame, slope: Array) -> Array:
    """One load for each output: on the actions, as far as those can explain an offset."""
    n, p, _, m = frame.sizes
    unexplained = np.linalg.svd(slope[:, p:n])[0][:, n - p :] if n > p else np.eye(n)
    left, sizes, right = np.linalg.svd(unexplained.T @ slope[:, n : n + m])
    loads = np.zeros((m + n, p))
    loads[:m, : len(sizes)] = right[: len(sizes)].T
    loads[m:, m:] = STATE_DRIFT * unexplained @ left[:, m:]
    return loads


def wander(frame: Frame, drift: float) -> Array:
    """The covariance of a step's change in the states, and in loads that drift by that much."""
    n, p, _, _ = frame.sizes
    gain, least = frame.system.gain, LEAST_WANDER * frame.noise.min()
    covariance = np.diag(np.r_[np.full(n, least), np.full(p, drift**2)])
    covariance[:n, :n] += gain * frame.noise @ gain.T
    return covariance


def _with_loads(frame: Frame, slope: Array, loads: Array) -> Array:
    n, p, _, m = frame.sizes
    a = np.eye(n + p)
    a[:n] += np.hstack([slope[:, :n], slope[:, n : n + m] @ loads[:m] + loads[m:]])
    return a


def steady_spread(frame: Frame, slope: Array, loads: Array, covariance: Array) -> Array | None:
    """The Kalman filter's covariance before a reading, once it is steady."""
    n, p, _, _ = frame.sizes
    unit, cost = frame.noise.max(), np.diag(np.r_[np.zeros(n + p), frame.noise])
    cost[: n + p, : n + p] = covariance
    found = solve_riccati(_with_loads(frame, slope, loads).T, np.eye(n + p, p), cost / unit, 1.0)
    return None if found is None else unit * found.value


def loop_margins(
    frame: Frame, law: TrackingLaw, point: Array, slope: Array, rival: Array | None = None
) -> tuple[float, float]:
    """The gain and delay margins of observer, gain and plant at a rest point; 0 if unstable.

    The plant has the slopes `rival`, of any order, if they are given.
    """
    true = slope if rival is None else rival
    order = len(true)
    (n, p, k, m), delays = frame.sizes, frame.system.delays[: frame.task.n_actions]
    if (spread := steady_spread(frame, slope, law.loads, law.wander)) is None:
        return 0.0, 0.0
    kalman = np.linalg.solve(spread[:p, :p] + np.diag(frame.noise), spread[:p]).T
    # Each quantity is its rows in (estimate, past actions, plant, plant's queue, applied action).
    kept, b = np.maximum(delays, 1), slope[:, n : n + m]
    ends = np.cumsum([n + p, kept.sum(), order, delays.sum()])
    estimate, past, plant, queue, applied = np.split(np.eye(ends[-1] + m), ends)
    estimate = estimate + kalman @ (plant[:p] - estimate[:p])
    lines = [np.vstack([own[:1], own])[: 1 + d] for own, d in _each(past, kept, delays)]

    def after(lines: list[Array]) -> Array:
        moved: Array = _with_loads(frame, slope, law.loads) @ estimate
        moved[:n] += b @ np.array([line[-1] for line in lines])
        return moved

    unmoved = np.zeros((frame.line - m - delays.sum(), ends[-1] + m))
    raw = np.vstack([estimate[:n], *lines, unmoved, (after(lines) - estimate)[:n]])
    for line, move in zip(lines, law.local_gain(frame, point)[:, :-k] @ raw, strict=True):
        line[0] += move
    queues = [np.vstack([applied[j], own]) for j, (own, _) in enumerate(_each(queue, delays, kept))]
    loop = np.vstack(
        [
            after(lines),
            *(line[:size] for line, size in zip(lines, kept, strict=True)),
            plant + true[:, : order + m] @ np.vstack([plant, *(own[-1] for own in queues)]),
            *(own[:-1] for own in queues),
        ]
    )
    a, into = (1 - LEAK) * loop[:, :-m], (1 - LEAK) * loop[:, -m:]
    gain = -np.array([line[0, :-m] for line in lines])
    is_stable = np.abs(np.linalg.eigvals(a - into @ gain)).max() < 1
    return margins(a, into, gain) if is_stable else (0.0, 0.0)


def _each(rows: Array, lengths: Indices, others: Indices) -> list[tuple[Array, int]]:
    return list(zip(np.split(rows, np.cumsum(lengths)[:-1]), others, strict=True))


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
