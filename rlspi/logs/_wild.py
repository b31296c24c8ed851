"""Values that no signal took, such as a logger's -9999.

A column's range starts as that of its middle values, and grows over every value within `FAR` times
its width. What stays outside is wild, unless the log shows that it happened: a signal passes
through other values on its way back, and a pulse of an input moves another column.
"""

from itertools import product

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
        inputs: Which columns may jump and come straight back, as a state cannot.
        bounds: A low and a high row. Nothing between them is wild.
    """

    def __init__(self, inputs: Mask, bounds: Array) -> None:
        self._inputs, self._bounds = inputs, bounds
        self._seen = [(np.inf, -np.inf)] * len(inputs)

    def wild(self, values: Array) -> Mask:
        """Which of these values, with a row for each column and NaN for none, are wild."""
        wild = np.array([self._outside(i, column) for i, column in enumerate(values)])
        # A row whose state is a sentinel is no evidence of a pulse.
        spoiled = wild[~self._inputs].any(0)
        for i in np.flatnonzero(self._inputs & wild.any(1)).tolist():
            others = np.delete(np.where(wild, np.nan, values), i, 0)
            offsets, untried = values[i] - np.mean(self._seen[i]), wild[i] & ~spoiled
            # By size and nearest first, so that a sentinel is not credited with a pulse's answer.
            while untried.any():
                pulses = untried & (np.abs(offsets) <= FAR * np.abs(offsets[untried]).min())
                largest = pulses & (np.abs(offsets) == np.abs(offsets[pulses]).max())
                if any(_is_answered(p, offsets, wild[i], others) for p in (pulses, largest)):
                    self._seen[i] = _hull(self._seen[i], values[i, pulses])
                    wild[i] = self._outside(i, values[i])
                untried &= wild[i] & ~pulses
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


def _is_answered(pulses: Mask, offsets: Array, far: Mask, others: Array) -> bool:
    """Whether, after most `pulses`, one of the `others` moves as it does after no `far` value."""
    starts = np.flatnonzero(pulses & ~np.append(False, pulses[:-1]))
    for span, column in product(SPANS, others):
        reach, weights = DEAD_TIME + 2 * span, np.repeat([1 / span, -1 / span], span)
        padded = np.pad(column, (2 * span - 1, reach), constant_values=np.nan)
        moves = np.convolve(padded, weights, "valid")
        known = ~np.isnan(moves)
        moves = np.where(known, moves - np.median(moves[known]) if known.any() else 0, 0)
        quiet = known & (np.convolve(np.pad(far, (0, reach)), np.ones(reach))[: len(moves)] == 0)
        # Moves that owe nothing to the pulses cancel, as one over the root of their number.
        usual = np.abs(moves).max() / np.sqrt(len(starts))
        # Overlapping means repeat one another, so a longer span needs more rows to compare.
        if quiet.sum() >= reach * span:
            usual = np.abs(moves[quiet]).max()
        answers = np.sort(np.sign(offsets[starts]) * moves[starts + np.arange(reach)[:, None]])
        typical = max(answers[:, (len(starts) - 1) // 2].max(), -answers[:, len(starts) // 2].min())
        if typical > ANSWER * usual:
            return True
    return False
