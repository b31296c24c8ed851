"""Held-out error: how well a model predicts rows that it was not fitted on, many steps ahead."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model.robust import NEGLIGIBLE, variance
from rlspi.model.system import System

# One block of rows in this many is held out. There are at least this many blocks, of up to this
# many rows each.
EVERY, LEAST_BLOCKS, LONGEST_BLOCK = 4, 16, 64
# The free runs have about this many steps in all.
WORK = 8192
# Under inputs stretched by this factor, a sound model's outputs stay within this many times the
# half-range of the data.
STRETCH, STRAY = 1.2, 2.0


@dataclass(frozen=True, eq=False)
class Validation:
    """What free runs of up to `horizon` steps showed, for each output.

    Attributes:
        fit: 100 (1 - |error| / |y - mean|).
        error: The root mean square, in half-widths.
    """

    fit: Array
    error: Array
    horizon: int


class HeldOut:
    """A split of the rows. The first `lead` of each segment only give its starting state.

    Attributes:
        held: Which readings are held out.
    """

    def __init__(self, data: Segments, lead: int, horizon: int, work: int = WORK) -> None:
        self.data = data
        block = max(1, min(LONGEST_BLOCK, len(data) // LEAST_BLOCKS))
        eligible = data.positions >= lead
        self.held: NDArray[np.bool_] = eligible & (
            np.cumsum(eligible) // block % EVERY == EVERY // 2
        )
        self.horizon = horizon = int(min(horizon, data.positions.max() - lead + 1))
        origins = data.origins(lead - 1)
        ahead = np.minimum(data.remaining[origins], horizon)
        before = np.cumsum(self.held)
        origins = origins[before[origins + ahead] > before[origins]]
        self._origins = origins = origins[:: 1 + len(origins) * horizon // work]
        steps = np.arange(horizon + 1)
        self._rows = (origins[:, None] + np.minimum(steps, data.remaining[origins, None])).ravel()
        scored = (steps > 0) & (steps <= data.remaining[origins, None])
        self._scored = np.flatnonzero(scored.ravel() & self.held[self._rows])
        self._spans = (horizon + 1) * (np.arange(len(origins))[:, None] + np.array([0, 1]))
        # A run that strays beyond the bounds counts as little as a step taken there.
        weights = data.weights[self._rows].reshape(len(origins), -1)
        self._weights = np.minimum.accumulate(weights, 1).ravel()[self._scored - 1, None]

    def free_runs(self, system: System, states: Array, used: NDArray[np.bool_]) -> Array:
        """The errors of runs that start from an observer's states, with its one next reading."""
        data, origins = self.data, self._origins
        readings = np.full((len(self._rows), system.outputs), np.nan)
        readings[:: self.horizon + 1] = np.where(used[origins], data.outputs[origins], np.nan)
        inputs = data.delayed(system.delays)[self._rows]
        path = system.run(readings, inputs, self._spans, states[origins])
        errors = data.outputs[self._rows[self._scored]] - path[self._scored, : system.outputs]
        weighted: Array = self._weights * errors
        return weighted

    def score(self, one_step: Array, free_runs: Array) -> float:
        """The mean logarithm of the error's variance, one step and many steps ahead.

        `one_step` has an error for every row.
        """
        rows = np.flatnonzero(self.held)
        near = variance(one_step[rows] * self.data.weights[rows - 1, None])
        return float(np.log(near * variance(free_runs)).mean() / 2)

    def report(self, free_runs: Array, used: NDArray[np.bool_]) -> Validation:
        """Readings that were not `used` are spikes, and do not count."""
        rows = self._rows[self._scored]
        kept = (
            used[rows] & used[self._rows[self._scored // (self.horizon + 1) * (self.horizon + 1)]]
        )
        count = np.maximum(kept.sum(0), 1)
        error = np.sqrt(np.square(free_runs * kept).sum(0) / count)
        outputs = self.data.outputs[rows]
        spread = np.sqrt(np.square(self._weights * (outputs - outputs.mean(0))).mean(0))
        return Validation(100 * (1 - error / (spread + NEGLIGIBLE)), error, self.horizon)


def strays(system: System, data: Segments) -> bool:
    """Whether the model of a stable plant leaves its data far behind, under inputs much like its own.

    They are the recorded ones, forwards and then backwards, and a little larger. A few held-out
    blocks do not show every corner in which curved terms have the wrong slope.
    """
    mean = data.inputs.mean(0)
    inputs = mean + STRETCH * (np.vstack([data.inputs, data.inputs[::-1]]) - mean)
    unread, first = np.full((len(inputs), system.outputs), np.nan), system.reach.mean(0)
    states = system.run(unread, inputs, np.array([[0, len(inputs)]]), first[None, : system.order])
    low, high = system.reach[:, : system.outputs]
    return bool((np.abs(2 * states[:, : system.outputs] - low - high) > STRAY * (high - low)).any())
