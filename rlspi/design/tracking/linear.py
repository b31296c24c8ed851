"""The linear parts of a tracking law. `jacobian` is that of the change of state in (x, inputs).

The LQR acts in velocity form: on the errors, and on the change of state if the action stays. Both
are 0 at rest on the set point, so no error in its gain causes an offset.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlspi._riccati import solve_riccati
from rlspi._validation import Array
from rlspi.policy.frame import Frame

# Hidden motion costs this share of an error, so that the Riccati equation sees every mode.
LEAST_COST = 1e-6
# A step has settled once this share of its cost is left. It is followed for up to this many steps.
UNSPENT, LONGEST = 1e-3, 2048
# Loads that no action could mimic drift by this share of the others' drift.
STATE_DRIFT = 0.03
# The process noise of a state is at least this share of the sensors', so that a Kalman gain exists.
LEAST_PROCESS_NOISE = 1e-6


@dataclass(frozen=True, eq=False)
class VelocityLqr:
    """Its move is `gain` z, and its cost z' `value` z. `change` is the state's, and `loop` the
    next z, from z under that move. The first k entries of z are errors."""

    gain: Array
    value: Array
    change: Array
    loop: Array

    @classmethod
    def of(cls, jacobian: Array, errors: Array, moves: Array, unit: float) -> VelocityLqr | None:
        """`unit` is the weight of a usual error."""
        n, k, m = len(jacobian), len(errors), len(moves)
        onward, b = np.vstack([np.eye(k, n), np.eye(n) + jacobian[:, :n]]), jacobian[:, n : n + m]
        a = np.hstack([np.eye(k + n, k), onward])
        cost = np.diag(np.r_[errors, np.full(n, LEAST_COST * unit), moves])
        if (found := solve_riccati(a, onward @ b, cost, unit)) is None:
            return None
        change = np.eye(n, k + n, k) - b @ found.gain
        return cls(-found.gain, found.value, change, a - onward @ b @ found.gain)

    @cached_property
    def _response(self) -> tuple[Array, Array]:
        """The loop's powers, and the share of the cost of a step that each leaves."""
        powers, k = np.eye(len(self.loop))[None], len(self.loop) - len(self.change)
        while True:
            left = ((self.value @ powers[..., :k]) * powers[..., :k]).sum((1, 2))
            if left[len(left) // 2] <= UNSPENT * left[0] or len(left) >= LONGEST:
                return powers, left / (left[0] or 1)
            powers = np.concatenate([powers, powers[-1] @ self.loop @ powers])

    @property
    def settling(self) -> int:
        return int(np.append(self._response[1] <= UNSPENT, True).argmax())

    @property
    def largest_moves(self) -> Array:
        """Their squares, from a cost to go of 1."""
        squares: Array = (self.gain @ np.linalg.pinv(self.value) * self.gain).sum(1)
        return squares

    def travel(self, outputs: int) -> tuple[Array, Array]:
        """A matrix T and spans, such that no output or action goes further than the root of its
        span times z' T z."""
        rows = np.cumsum(np.vstack([self.change[:outputs], self.gain]) @ self._response[0], 0)
        shares = rows / (np.abs(rows).max((0, 2), keepdims=True) + np.finfo(float).tiny)
        matrix = np.tensordot(shares, shares, ((0, 1), (0, 1)))
        matrix += LEAST_COST * matrix.trace() * np.eye(len(matrix))
        return matrix, ((rows @ np.linalg.inv(matrix)) * rows).sum(2).max(0)


def load_directions(frame: Frame, jacobian: Array) -> Array:
    """One load for each output: on the actions, as far as those can explain an offset."""
    n, p, _, m = frame.sizes
    unexplained = np.linalg.svd(jacobian[:, p:n])[0][:, n - p :] if n > p else np.eye(n)
    left, sizes, right = np.linalg.svd(unexplained.T @ jacobian[:, n : n + m])
    loads = np.zeros((m + n, p))
    loads[:m, : len(sizes)] = right[: len(sizes)].T
    loads[m:, m:] = STATE_DRIFT * unexplained @ left[:, m:]
    return loads


def process_noise(frame: Frame, effects: Array, drift: float, steps: float) -> Array:
    """What an observer assumes: loads that drift by that much in a step.

    They also jitter, by `steps` times as much. The observer then follows the state at once, and the
    loads over that many steps, as the reset of a PID does. `effects` are the loads' on the states.
    The noise that the data shows is left out, as the filter for it has poor margins.
    """
    n, p, _, _ = frame.sizes
    least = LEAST_PROCESS_NOISE * frame.noise.min()
    noise = np.diag(np.r_[np.full(n, least), np.full(p, drift**2)])
    noise[:n, :n] += (steps * drift) ** 2 * effects @ effects.T
    return noise
