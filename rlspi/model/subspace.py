"""What a long ARX fit shows: feedback, what a model has missed, and first guesses at hidden states.

It predicts each reading from the ones before it and from past inputs, so it holds in closed loop.
The states are what it predicts of the future (predictor-based subspace identification).
"""

from dataclasses import replace
from math import log

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlspi._ext.gram import extent, products
from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model.robust import NEGLIGIBLE, variance
from rlspi.model.system import System
from rlspi.model.terms import monomials

# The most rows of history, and the most columns that they make.
MOST_LAGS, MOST_COLUMNS = 40, 200
# The history is shortened until this share of the rows has it, and each column has this many rows.
LEAST_SHARE, ROWS_PER_COLUMN = 0.25, 5
# Chance gains this many times the variance of a sum of squares once in millions.
DECISIVE = 25.0
# A controller answers a reading within this many steps, and then explains this share of its moves.
REACTION, LEAST_REACTION = 3, 0.01
# Errors are white if the past tells under this share of them. Before there is any hidden state,
# that is asked of this many rows of the past.
LEAST_MEMORY, RECENT = 0.03, 4
RIDGE = 1e-10
# Hidden states get this standard deviation, which is usual for a measured one.
HIDDEN_SIZE = 0.3


def history(data: Segments, delay: int = 0) -> int:
    """How many rows before each can be used, after that dead time. Below 2, the rows are in no
    useful order."""
    width = data.outputs.shape[1] + data.inputs.shape[1]
    counts = np.bincount(data.positions[data.remaining > 0], minlength=delay + MOST_LAGS)
    rows, lags = counts[::-1].cumsum()[::-1][delay:][:MOST_LAGS], np.arange(1, MOST_LAGS + 1)
    enough = rows >= np.maximum(LEAST_SHARE * rows[0], ROWS_PER_COLUMN * width * lags)
    return int((enough & (width * lags <= max(MOST_COLUMNS, 2 * width))).sum())


def _lagged(signals: Array, lags: int) -> Array:
    """A view whose row t is that of the signals and then the ones before it, newest first."""
    width = signals.shape[1]
    backwards = np.append(signals[::-1], np.zeros((lags - 1) * width))
    return sliding_window_view(backwards, lags * width)[::width][::-1]


def _gram(weights: Array, rows: Indices | None, *blocks: Array) -> Array:
    """Of 1 and the blocks' columns, over those rows of each, or over all."""
    ones = np.broadcast_to(1.0, (len(weights), 1))
    gram = products([ones, *blocks], weights if rows is None else weights[rows], rows)
    gram.flat[:: len(gram) + 1] += RIDGE * gram.diagonal() + NEGLIGIBLE**2
    return gram


def _gains(gram: Array, order: Indices, targets: int) -> Array:
    """What each column adds to those before it in `order`, for the last columns as targets.

    It is in units of what all of them leave.
    """
    order = np.r_[order, len(gram) - targets : len(gram)]
    factor = np.linalg.cholesky(gram[order[:, None], order])[-targets:]
    gains: Array = np.square(np.linalg.solve(factor[:, -targets:], factor[:, :-targets])).sum(0)
    return gains


def has_feedback(data: Segments, lags: int) -> bool:
    """Whether the inputs answer what was new in the latest readings."""
    rows, (p, m) = data.origins(lags), (data.outputs.shape[1], data.inputs.shape[1])
    if len(rows) <= 2 * lags * (p + m):
        return True
    outputs, inputs = _lagged(data.outputs, lags), _lagged(data.inputs, lags + 1)
    gram = _gram(data.weights, rows, inputs[:, m:], outputs[:, ::-1], data.inputs)
    latest = p * min(REACTION, lags)
    gain = _gains(gram, np.arange(len(gram) - m), m)[-latest:].sum()
    return bool(gain > max(LEAST_REACTION, latest * m * log(len(rows)) / len(rows)))


def answering_inputs(data: Segments) -> NDArray[np.bool_]:
    """Which inputs move an output within their own row, by at least half as much as in the next.

    Under feedback that cannot be told, as the inputs then answer the outputs within the row.
    """
    p, m, lags = data.outputs.shape[1], data.inputs.shape[1], history(data) - 1
    if lags < 2:
        return np.zeros(m, bool)
    rows = data.origins(lags - 1)
    early = replace(data, inputs=np.roll(data.inputs, -1, 0)).subset(data.origins())
    if has_feedback(early, lags):
        return np.zeros(m, bool)
    past = _lagged(data.inputs, lags), _lagged(data.outputs, lags)
    gram = _gram(data.weights, rows, data.inputs[1:], *past, data.outputs[1:])
    inverse = np.linalg.inv(gram[:-p, :-p])
    theta = inverse @ gram[:-p, -p:]
    noise = (gram[-p:, -p:] - gram[-p:, :-p] @ theta).diagonal() / (len(rows) - len(inverse))
    now, later = theta[1 : 1 + m], theta[1 + m : 1 + 2 * m]
    # What the same row tells must be more than all that is left.
    is_sure = now**2 > len(rows) * np.outer(inverse.diagonal()[1 : 1 + m], noise)
    # Feedback that is too weak to be seen otherwise shows by its sign, which opposes the plant's.
    is_sure &= now * theta[1 : 1 + m * (lags + 1)].reshape(-1, m, p).sum(0) > 0
    return np.asarray((is_sure & (2 * np.abs(now) > np.abs(later))).any(1))


def unexplained(data: Segments, lags: int, skipped: int = 0) -> Array:
    """The variance of each output that the past leaves, without that many of its latest inputs."""
    rows, (p, m) = data.origins(lags - 1), (data.outputs.shape[1], data.inputs.shape[1])
    past = _lagged(data.outputs, lags), _lagged(data.inputs, lags)[:, skipped * m :]
    factor = np.linalg.cholesky(_gram(data.weights, rows, *past, data.outputs[1:]))
    variances: Array = np.square(factor[-p:, -p:]).sum(1) / len(rows)
    return variances


def memory(data: Segments, errors: Array, lags: int) -> float:
    """The share of an observer's errors that earlier errors and inputs tell, beyond chance."""
    rows, (p, m) = data.origins(lags - 1), (data.outputs.shape[1], data.inputs.shape[1])
    gram = _gram(data.weights, rows, _lagged(np.hstack([errors, data.inputs]), lags), errors[1:])
    gain = (len(rows) - len(gram)) * _gains(gram, np.arange(len(gram) - p), p).sum()
    freedom = p * lags * (p + m)
    return float((gain - freedom - np.sqrt(DECISIVE * freedom)) / (p * len(rows)))


class Subspace:
    """Linear models with up to `most` hidden states, for given dead times."""

    def __init__(self, data: Segments, delays: Indices, most: int) -> None:
        self.data, self.delays, self.inputs = data, delays, data.delayed(delays)
        p, skip = data.outputs.shape[1], int(delays.max())
        lags = history(data, skip)
        rows = data.origins(skip + lags - 1)
        past = _lagged(np.hstack([data.outputs, self.inputs]), lags)
        gram = _gram(data.weights, rows, past, data.outputs[1:])
        theta = np.linalg.solve(gram[:-p, :-p], gram[:-p, -p:])
        past, width = past[rows], p + len(delays)
        next_outputs = theta[0] + past @ theta[1:]
        spread = (data.outputs[rows + 1] - next_outputs).std(0) + NEGLIGIBLE
        ahead = np.zeros((lags * width, lags - 1, p))
        for step in range(1, lags):
            ahead[: -step * width, step - 1] = theta[1 + step * width :] / spread
        ahead = ahead.reshape(len(ahead), (lags - 1) * p)
        # The future is a linear map of the past, and so need not be formed.
        past -= past.mean(0)
        covariance = products([past])
        link = theta[1:].T @ covariance
        ahead -= theta[1:] @ np.linalg.lstsq(link @ theta[1:], link @ ahead)[0]
        values, vectors = np.linalg.eigh(ahead.T @ covariance @ ahead)
        self.rank = p + min(most, int((values > RIDGE * values.max(initial=0)).sum()))
        hidden = past @ (ahead @ vectors[:, ::-1][:, : self.rank - p])
        # The state that goes with each of these rows, from the rows before it.
        self.rows = rows + 1
        self.states = np.c_[next_outputs, HIDDEN_SIZE * hidden / hidden.std(0)]

    def system(self, order: int) -> System:
        data, p = self.data, self.data.outputs.shape[1]
        pairs = np.flatnonzero(np.diff(self.rows) == 1)
        rows, states = self.rows[pairs], self.states[:, :order]
        z = np.hstack([states[pairs], self.inputs[rows]])
        errors = data.outputs[rows] - z[:, :p]
        gram = _gram(data.weights[rows], None, z, errors, states[pairs + 1] - states[pairs])
        both = np.asarray(np.linalg.solve(gram[:-order, :-order], gram[:-order, -order:]).T, float)
        weights, gain = both[:, :-p], both[:, -p:]
        reach = extent(z)
        return System(
            monomials(z.shape[1], 1),
            weights,
            gain,
            self.delays,
            reach,
            0 * weights[:, 1:],
            variance(errors),
        )
