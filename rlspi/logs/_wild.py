"""Values that no signal took, such as a logger's -9999.

A column's range starts as that of its middle values, and grows over every value within `FAR` times
its width. What stays outside is wild, unless the log shows that it happened: a signal passes
through other values on its way back, and a pulse of an input moves another column.
"""

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array

type Mask = NDArray[np.bool_]

# The share of a column, at each end, that may be wild.
TAIL = 0.1
# Noise leaves no hole of this many times its own range, even in a short log.
FAR = 3.0
# A transient keeps at least this share of its size from one row to the next.
DECAY = 0.05
# A plant starts to answer a pulse within this many rows.
DEAD_TIME = 32
# An answer moves the mean over one of these numbers of rows: the long ones show it under noise.
SPANS = (1, 4, 16)
# It is this many times larger than any move elsewhere, which chance does not bring about.
ANSWER = 1.5
# The rows on each side of a chunk that are judged with it: several answers' length.
CONTEXT = 256


class Ranges:
    """The range that each column has shown so far.

    Args:
        signals: Which columns may show the answer to a pulse.
        inputs: Which columns may jump and come straight back, as a state cannot.
        bounds: A low and a high row. Nothing between them is wild.
    """

    def __init__(self, signals: Mask, inputs: Mask, bounds: Array) -> None:
        self._signals, self._inputs, self._bounds = signals, inputs, bounds
        self._seen = [(np.inf, -np.inf)] * len(inputs)

    def wild(self, values: Array) -> Mask:
        """Which of these values, with a row for each column and NaN for none, are wild."""
        wild = np.array([self._outside(i, column) for i, column in enumerate(values)])
        # A row whose state is a sentinel is no evidence of a pulse.
        spoiled = wild[~self._inputs].any(0)
        for i in np.flatnonzero(self._inputs & wild.any(1)).tolist():
            others = np.where(wild, np.nan, values)[self._signals & (np.arange(len(values)) != i)]
            # Nearest first, so that a sentinel is not credited with a real pulse's answer.
            while len(real := _pulses(values[i], wild[i] & ~spoiled, others)):
                nearest = np.abs(real - np.mean(self._seen[i])).argmin()
                self._seen[i] = _hull(self._seen[i], real[[nearest]])
                wild[i] = self._outside(i, values[i])
        return wild

    def _outside(self, i: int, column: Array) -> Mask:
        extremes = np.array([np.fmin.reduce(column), np.fmax.reduce(column)])
        if np.isnan(extremes[0]):
            return np.zeros(len(column), bool)
        if _near(self._seen[i], extremes).all():  # the usual case, which needs no sorting
            self._seen[i] = _hull(self._seen[i], extremes)
            return np.zeros(len(column), bool)
        known = column[~np.isnan(column)]
        tail = int(TAIL * len(known))
        middle = _hull(self._seen[i], np.partition(known, [tail, -1 - tail])[[tail, -1 - tail]])
        low, high = self._seen[i] = _grown(_hull(middle, _transients(column, middle)), known)
        floor, ceiling = self._bounds[:, i]
        outside: Mask = (column < min(low, floor)) | (column > max(high, ceiling))
        return outside


def _hull(span: tuple[float, float], values: Array) -> tuple[float, float]:
    return float(values.min(initial=span[0])), float(values.max(initial=span[1]))


def _near(span: tuple[float, float], values: Array) -> Mask:
    low, high = span
    return (low - FAR * (high - low) <= values) & (values <= high + FAR * (high - low))


def _grown(span: tuple[float, float], values: Array) -> tuple[float, float]:
    while len(values := values[(values < span[0]) | (values > span[1])]):
        if span[0] == span[1]:  # one level gives no scale, so the nearest other one is real
            near = values[[np.abs(values - span[0]).argmin()]]
        elif not len(near := values[_near(span, values)]):
            break
        span = _hull(span, near)
    return span


def _transients(column: Array, middle: tuple[float, float]) -> Array:
    """The values outside `middle` whose neighbour is out there too, and is not a mere repeat."""
    beyond = column - np.clip(column, *middle)
    before, after = np.abs(beyond[:-1]), np.abs(beyond[1:])
    least = np.maximum(DECAY * np.maximum(before, after), middle[1] - middle[0])
    moving = (np.sign(beyond[:-1]) == np.sign(beyond[1:])) & (before != after)
    pairs = moving & (np.minimum(before, after) > least)
    return np.concatenate([column[:-1][pairs], column[1:][pairs]])


def _pulses(column: Array, far: Mask, others: Array) -> Array:
    """Levels among the `far` values of an input that the `others` show to be real."""
    levels, level = np.unique(column[far], return_inverse=True)
    if not len(levels):
        return levels
    starts = np.flatnonzero(far & ~np.append(False, far[:-1]))
    if _in_step(starts, np.sign(column[starts] - np.nanmedian(column)), others):
        return np.sort(column[starts])[[len(starts) // 2]]
    # A sentinel may precede a move by chance, but not most of the times that it comes.
    return levels[2 * np.bincount(level, _answered(far, others)[far]) > np.bincount(level)]


def _in_step(starts: NDArray[np.intp], signs: Array, others: Array) -> bool:
    """Whether a column moves alike after most pulses of a train, which leaves no quiet rows."""
    for column in others:
        steps = np.nan_to_num(np.diff(column, append=np.full(DEAD_TIME, np.nan)))
        typical = np.median(signs * steps[starts + np.arange(DEAD_TIME)[:, None]], 1)
        # Moves that owe nothing to the pulses cancel, as one over the root of their number.
        if np.abs(typical).max() * np.sqrt(len(starts)) > ANSWER * np.abs(steps).max():
            return True
    return False


def _answered(pulses: Mask, others: Array) -> Mask:
    """The `pulses` after which one of the `others` moves as it does nowhere else."""
    answered, rows = np.zeros_like(pulses), np.flatnonzero(pulses)
    for span in SPANS:
        reach = DEAD_TIME + 2 * span
        after = np.convolve(pulses, np.ones(reach))[: len(pulses)] > 0
        for moves in (_moves(column, span) for column in others):
            # Overlapping means repeat one another, so a longer span needs more rows to compare.
            if len(usual := moves[~after & ~np.isnan(moves)]) >= reach * span:
                so_far = np.append(0, np.cumsum(moves > ANSWER * usual.max()))
                answered[rows] |= so_far[np.minimum(rows + reach, len(pulses))] > so_far[rows]
    return answered


def _moves(column: Array, span: int) -> Array:
    """At each row, how far the mean of the last `span` rows is from that of the `span` before."""
    weights = np.repeat([1 / span, -1 / span], span)
    padded = np.append(np.full(len(weights) - 1, np.nan), column)
    moves: Array = np.abs(np.convolve(padded, weights, "valid"))
    return moves
