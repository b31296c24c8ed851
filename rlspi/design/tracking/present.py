"""The controller that made a log, found by regression. In the user's units, with a delay q,

    (1 - pole q) Δu = T(q) r - N(q) y + F(q) d

which is a PID with a filtered derivative and a weight on its set point r, or a matrix of them. The
rows are differenced once more, over several steps, so that a set point which was not logged drops
out but for a few outliers at each of its steps. So do spells in manual or at a bound.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from rlspi._validation import Array, Complex, check_finite
from rlspi.data.segments import Segments
from rlspi.policy.fraction import Fraction

# The second difference is over each of these numbers of rows. Unless one fit is exact, their
# integral gains must agree to this share.
SPANS, AGREEMENT = (8, 3), 0.25
# No derivative has a slower filter. Such a pole would explain a smooth action by its own past.
SLOWEST_POLE = 0.95
# A fit takes between these numbers of rows.
LEAST_ROWS, MOST_ROWS = 128, 4096
# A PI looks at this many rows, and a PID at this many.
PI, PID = 2, 3
# The regression is reweighted this often. Its Cauchy loss bends at this many median errors.
PASSES, CAUCHY = 20, 1.5
# A law made the log if its median error, beyond the logger's rounding, is under this share of the
# median move. A later or a richer one must leave under this share of what a simpler one does.
UNEXPLAINED, BETTER, EXACT = 0.1, 0.5, 1e-4
# Rounding may explain up to this share. Its errors have a median of at most this many deviations.
MOST_ROUNDING, MEDIAN = 0.6, 0.85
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
    def integral(self) -> Array:
        """The move of each action in a step, for a lasting error in each output."""
        gains: Array = self.feedback.sum(0) / (1 - self.poles[:, None])
        return gains

    @property
    def is_reversed(self) -> bool:
        """Whether it is a single PI whose two actions are opposed, as they are in reverse time."""
        if self.feedback.size > PID or self.feedback[PI:].any():
            return False
        integral, proportional = self.feedback.sum(), -self.feedback[1].item()
        return bool(integral * proportional < -LEAST_INTEGRAL * proportional**2)

    def fraction(self, delay: Complex, units: Array) -> Fraction:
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
        """Of each action's motion, the share that is not this feedback."""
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
        poles, feedback, forward = (
            check_finite(arrays[name], name).reshape(to) * 1.0 for name, to in shapes.items()
        )
        return cls(poles, feedback, forward)


def present_controller(data: Segments, m: int, k: int, has_set_points: bool) -> Present | None:
    """None unless one law explains the bulk of every action's moves.

    The inputs of `data` are m actions, the disturbances, and last any k set points.
    """
    best, least = None, UNEXPLAINED / BETTER
    for lags, late in product((PI, PID), (0, 1)):
        fit = partial(_fit, data, m, k * has_set_points, k, lags, late)
        error, law = fit(SPANS[0])
        if error < EXACT:
            return law
        if law is None or error > BETTER * least:
            continue
        # The integral gain is small beside the rest, and so the first to go wrong.
        left, other = fit(SPANS[1])
        if left < EXACT:
            return other
        if other and np.linalg.norm(law.integral - other.integral) < AGREEMENT * np.linalg.norm(
            law.integral
        ):
            best, least = law, error
    return best


def _fit(
    data: Segments, m: int, logged: int, k: int, lags: int, late: int, span: int
) -> tuple[float, Present | None]:
    """The share that it leaves of the action that it explains least, and the law."""
    rows, p = data.origins(span + PID + 1), data.outputs.shape[1]
    rows = rows[:: 1 + len(rows) // MOST_ROWS]

    def changes(signals: Array, lag: int) -> Array:
        return signals[rows - lag] - signals[rows - lag - span]

    moves, seen = (
        np.diff(data.inputs[:, :m], axis=0, prepend=0),
        np.c_[data.outputs, data.inputs[:, m:]],
    )
    targets, before = changes(moves, 0), changes(moves, 1) * (lags == PID)
    # An integral acts on the error, so that T and N have the same sum.
    tied = _tied(lags, seen.shape[1], logged)
    columns = np.hstack([changes(seen, late + lag) for lag in range(lags)]) @ tied
    # Rows in which nothing moves, as under a coarse sensor, suit any law.
    is_moving = (np.abs(targets) > EXACT * np.abs(targets).max(0, initial=0)).any(1)
    if is_moving.sum() < LEAST_ROWS:
        return np.inf, None
    kept = is_moving | (np.abs(columns) > EXACT * np.abs(columns).max(0)).any(1)
    # Each signal comes in twice, or four times as a move, with the variance of its last digit.
    variances = (
        np.square([_resolution(each) for each in np.c_[data.outputs, data.inputs[:, :m]].T]) / 12
    )
    fits = [
        _robust(np.c_[before[:, j], columns][kept], targets[kept, j], 2 * variances[p + j] ** 0.5)
        for j in range(m)
    ]
    weights = np.array([each[0] for each in fits])
    if np.abs(weights[:, 0]).max() > SLOWEST_POLE:
        return np.inf, None
    gains = (weights[:, 1:] @ tied.T).reshape(m, lags, -1)
    gains = np.pad(gains, [(0, 0), (0, PID - lags), (0, 0)]).swapaxes(0, 1)
    feedback = -gains[..., :p]
    # A set point that was not logged, or never moved, is taken to act as its reading does.
    has_moved = np.ptp(seen[:, -k:], axis=0) * logged > 0
    forward = np.where(has_moved, gains[..., -k:], feedback[..., :k])
    rounding = MEDIAN * np.sqrt(4 * variances[p:] + 2 * np.square(feedback).sum(0) @ variances[:p])
    errors, usual = np.array([each[1:] for each in fits]).T
    if not usual.all():
        return np.inf, None
    left = np.maximum(errors - np.minimum(rounding, MOST_ROUNDING * usual), 0) / usual
    return float(left.max()), Present(weights[:, 0], feedback, forward, bool(late))


def _tied(lags: int, width: int, logged: int) -> Array:
    """The map to all the gains from the free ones. The last gain on each logged set point cancels
    the sum of the others and of those on its reading."""
    gains = np.eye(lags * width).reshape(lags, width, -1)
    set_points = slice(width - logged, width)
    gains[-1, set_points] = -gains[:, :logged].sum(0) - gains[:-1, set_points].sum(0)
    return gains.reshape(lags * width, -1)[:, : lags * width - logged]


def _resolution(signal: Array) -> float:
    gaps = np.diff(np.sort(signal))
    gaps = gaps[gaps > np.finfo(np.float32).eps * np.ptp(signal)]
    return float(gaps.min()) if len(gaps) else 0.0


def _robust(columns: Array, target: Array, rounding: float) -> tuple[Array, float, float]:
    """The weights, the median error and the median target."""
    sizes = np.linalg.norm(columns, axis=0) + np.finfo(float).tiny
    columns, errors, usual = columns / sizes, target, np.median(np.abs(target))
    for _ in range(PASSES):
        bend = (
            CAUCHY * np.median(np.abs(errors))
            + CAUCHY * rounding
            + EXACT * usual
            + np.finfo(float).tiny
        )
        weighted = columns.T / (1 + np.square(errors / bend))
        weights = np.linalg.lstsq(weighted @ columns, weighted @ target)[0]
        errors, before = target - columns @ weights, errors
        if np.abs(errors - before).max() < EXACT * usual:
            break
    return weights / sizes, float(np.median(np.abs(errors))), float(usual)
