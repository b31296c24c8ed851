"""Held-out error: how well a model predicts rows that it was not fitted on, many steps ahead."""

from dataclasses import dataclass
from math import log

import numpy as np
from numpy.typing import NDArray

from rlspi._ext.doubling import radius
from rlspi._validation import Array
from rlspi.data.segments import Segments
from rlspi.model.robust import LEAST_FREE_OUTLIER, LEAST_OUTLIER, NEGLIGIBLE, capped_squares
from rlspi.model.system import System

# One block of rows in this many is held out. There are at least this many blocks, of up to this
# many rows each.
EVERY, LEAST_BLOCKS, LONGEST_BLOCK = 4, 16, 64
# The free runs have about this many steps in all.
WORK = 8192
# A score beats another by this much, and a more complex one by this many standard errors too.
MARGIN, CAUTION = 0.02, 1.0
# It usually does if it lowers the logarithm of the variance by this much in the median block.
USUAL_MARGIN = 0.1
# Free runs last this long for a stable plant in open loop. Feedback makes the inputs tell of the
# noise, which long runs would reward, so then they last this long, or until errors grow this much.
LONG_HORIZON, HORIZON, GROWTH = 128, 16, 3.0
# A model's ensemble has this many pairs of others, at this many standard errors.
PAIRS, STANDARD_ERRORS = 3, 1.75
# Under inputs stretched by this factor, a sound model's outputs stay within this many times the
# half-range of the data.
STRETCH, STRAY = 1.2, 3.0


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


@dataclass(frozen=True, eq=False)
class Score:
    """The mean logarithm of the error's variance, and how much each held-out block adds to it."""

    value: float
    shares: Array

    def beats(self, other: Score, standard_errors: float) -> bool:
        """By a margin, and by that many standard errors of the blocks' disagreement."""
        chance = (self.shares - other.shares).std() * np.sqrt(len(self.shares))
        return bool(self.value < other.value - MARGIN - standard_errors * chance)

    def usually_beats(self, other: Score) -> bool:
        """Clearly, in most of the blocks."""
        kept = (self.shares > 0) & (other.shares > 0)
        ratios = np.log(self.shares[kept] / other.shares[kept]) + self.value - other.value
        return bool(np.median(ratios) < -USUAL_MARGIN)


class HeldOut:
    """A split of the rows. The first `lead` of each segment only give its starting state.

    A score cannot tell errors apart that are well under `least_noise`.

    Attributes:
        held: Which readings are held out.
    """

    def __init__(
        self, data: Segments, lead: int, horizon: int, work: int = WORK, least_noise: float = 0
    ) -> None:
        self.data, self._least_noise = data, least_noise
        eligible = data.positions >= lead
        block = max(1, min(LONGEST_BLOCK, int(eligible.sum()) // LEAST_BLOCKS))
        self.held: NDArray[np.bool_] = eligible & (
            np.cumsum(eligible) // block % EVERY == EVERY // 2
        )
        self._blocks = np.cumsum(eligible) // (block * EVERY)
        self.horizon = horizon = min(horizon, int(data.positions.max()) - lead + 1)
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

    def runs_of(self, system: System) -> Array:
        """`free_runs`, from the states of its own observer."""
        data, spans = self.data, self.data.spans()
        first = np.zeros((len(spans), system.order))
        first[:, : system.outputs] = data.outputs[spans[:, 0]]
        states = system.run(
            data.outputs, data.delayed(system.delays), spans, first, system.start_up()[0]
        )
        return self.free_runs(system, states, np.ones(data.outputs.shape, bool))

    def score(self, errors: Array | None, free_runs: Array | None = None) -> Score:
        """Of an error for every row and those of `free_runs`; alone, either is a free run's."""
        least = LEAST_FREE_OUTLIER if free_runs is None or errors is None else LEAST_OUTLIER
        rows, count = np.flatnonzero(self.held), self._blocks[-1] + 1
        value, shares = 0.0, np.zeros(count)
        parts = [] if errors is None else [(errors[rows] * self.data.weights[rows - 1, None], rows)]
        parts += [] if free_runs is None else [(free_runs, self._rows[self._scored])]
        for part, where in parts:
            squares = capped_squares(part, least) + self._least_noise**2
            totals = squares.sum(0)
            value += np.log(totals / len(part)).mean() / len(parts)
            shares += np.bincount(self._blocks[where], (squares / totals).mean(1), count) / len(
                parts
            )
        return Score(value, shares)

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


def horizon_of(system: System) -> int:
    growth = radius(system.a)
    return HORIZON if growth <= 1 else int(np.clip(log(GROWTH) / log(growth), 2, HORIZON))


def strays(system: System, data: Segments) -> bool:
    """Whether the model of a stable plant leaves its data far behind, under like inputs.

    They are the recorded ones, forwards and then backwards, and a little larger. A few held-out
    blocks do not show every corner in which curved terms have the wrong slope.
    """
    mean = data.inputs.mean(0)
    inputs = mean + STRETCH * (np.vstack([data.inputs, data.inputs[::-1]]) - mean)
    unread, first = np.full((len(inputs), system.outputs), np.nan), system.reach.mean(0)
    states = system.run(unread, inputs, np.array([[0, len(inputs)]]), first[None, : system.order])
    low, high = system.reach[:, : system.outputs]
    return bool((np.abs(2 * states[:, : system.outputs] - low - high) > STRAY * (high - low)).any())
