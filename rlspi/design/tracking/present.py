"""The controller that made a log, found by regression. In the user's units, with a delay q,

    (1 - pole q) Δu = T(q) r - N(q) y + F(q) d

which is a PID with a filtered derivative and a weight on its set point r, or a matrix of them. The
rows are differenced once more, over several steps, so that a set point which was not logged drops
out but for a few outliers at each of its steps. So do spells in manual or at a bound.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from rlspi._validation import Array, check_finite
from rlspi.data.segments import Segments

# The second difference is over this many rows, and a fit takes up to this many.
SPAN, MOST_ROWS, LEAST_ROWS = 8, 4096, 64
# A PI looks at this many rows, and a PID at this many.
PI, PID = 2, 3
# The regression is reweighted this often. Its Cauchy loss bends at this many median errors.
PASSES, CAUCHY = 12, 3.5
# A law made the log if its median error is under this share of the median move. A later or a richer
# one must leave under this share of what a simpler one does, and none can do better than rounding.
UNEXPLAINED, BETTER, ROUNDING = 0.1, 0.5, 1e-6
# An integral gain under this share of the proportional one may be none.
LEAST_INTEGRAL = 1e-3
# What moves an action besides its feedback is measured over this many rows.
WINDOW = 64


@dataclass(frozen=True, eq=False)
class Present:
    """`feedback` is N and `forward` is T, each of shape (lag, action, signal).

    Attributes:
        is_late: Whether each action answers the reading of the row before its own.
    """

    poles: Array
    feedback: Array
    forward: Array
    is_late: bool = False

    @property
    def is_reversed(self) -> bool:
        """Whether it is a single PI whose two actions are opposed, as they are in reverse time."""
        if self.feedback.size > PID or self.feedback[PI:].any():
            return False
        integral, proportional = self.feedback.sum(), -self.feedback[1].item()
        return bool(integral * proportional < -LEAST_INTEGRAL * proportional**2)

    def fraction(self, delay: Array, units: Array) -> tuple[Array, Array, Array]:
        """M, N and T of M u = T r - N y at each value of `delay`, in these units of (y, u)."""
        lags, m, p = self.feedback.shape
        powers, ratios = delay[:, None] ** np.arange(lags), units[:p] / units[p : p + m, None]
        own = ((1 - delay[:, None]) * (1 - delay[:, None] * self.poles))[:, None] * np.eye(m)
        feedback, forward = (
            np.tensordot(powers, each * ratios[:, : each.shape[2]], 1)
            for each in (self.feedback, self.forward)
        )
        return own, feedback, forward

    def independent_shares(self, data: Segments) -> Array:
        """Of each action's motion, the share that is not this feedback. It alone shows the plant."""
        rows, m = data.origins(len(self.feedback)), len(self.poles)
        moves = np.diff(data.inputs[:, :m], axis=0, prepend=0)
        left = moves[rows] - self.poles * moves[rows - 1]
        left += sum(data.outputs[rows - lag] @ each.T for lag, each in enumerate(self.feedback))
        totals = np.cumsum([left / (1 - self.poles), moves[rows]], 1)
        own, whole = (totals[:, WINDOW:] - totals[:, :-WINDOW]).var(1)
        shares: Array = own / (whole + np.finfo(float).tiny)
        return shares

    def arrays(self) -> dict[str, Array]:
        return {"poles": self.poles, "feedback": self.feedback, "forward": self.forward}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], p: int, k: int, m: int) -> Present:
        shapes = {"poles": (m,), "feedback": (PID, m, p), "forward": (PID, m, k)}
        return cls(*(check_finite(arrays[name], name).reshape(to) * 1.0 for name, to in shapes.items()))


def present_controller(data: Segments, m: int, k: int, has_set_points: bool) -> Present | None:
    """None unless one law explains the bulk of every action's moves.

    The inputs of `data` are m actions, the disturbances, and last any k set points.
    """
    rows, p = data.origins(SPAN + PID + 1), data.outputs.shape[1]
    if len(rows := rows[:: 1 + len(rows) // MOST_ROWS]) < max(LEAST_ROWS, 2 * WINDOW):
        return None

    def changes(signals: Array, lag: int) -> Array:
        return signals[rows - lag] - signals[rows - lag - SPAN]

    moves, seen = np.diff(data.inputs[:, :m], axis=0, prepend=0), np.c_[data.outputs, data.inputs[:, m:]]
    targets, before = changes(moves, 0), changes(moves, 1)
    # Rows in which nothing moves, as under a coarse sensor, suit any law.
    moving = np.abs(targets) > ROUNDING * np.abs(targets).max(0)
    if moving.sum(0).min() < LEAST_ROWS:
        return None
    best, least = None, UNEXPLAINED / BETTER
    for lags, late in product((PI, PID), (0, 1)):
        columns = np.hstack([changes(seen, late + lag) for lag in range(lags)])
        fits = [
            _robust(np.c_[before[:, j] * (lags == PID), columns][own], targets[own, j])
            for j, own in enumerate(moving.T)
        ]
        weights, error = np.array([each for each, _ in fits]), max(each for _, each in fits)
        if error + ROUNDING < BETTER * least and np.abs(weights[:, 0]).max() < 1:
            gains = np.pad(weights[:, 1:].reshape(m, lags, -1), [(0, 0), (0, PID - lags), (0, 0)])
            feedback = -gains[..., :p].swapaxes(0, 1)
            forward = gains[..., -k:].swapaxes(0, 1) if has_set_points else feedback[..., :k]
            # At rest it is on its set point, even if that never moved.
            forward = np.where(forward.any((0, 1)), forward, feedback[..., :k])
            best, least = Present(weights[:, 0], feedback, forward, bool(late)), error
    return best


def _robust(columns: Array, target: Array) -> tuple[Array, float]:
    """The weights, and the median error as a share of the median target."""
    sizes = np.linalg.norm(columns, axis=0) + np.finfo(float).tiny
    columns, errors, usual = columns / sizes, target, np.median(np.abs(target))
    for _ in range(PASSES):
        bend = CAUCHY * np.median(np.abs(errors)) + ROUNDING * usual
        weighted = columns.T / (1 + np.square(errors / bend))
        weights = np.linalg.lstsq(weighted @ columns, weighted @ target)[0]
        errors = target - columns @ weights
    return weights / sizes, float(np.median(np.abs(errors)) / usual)
