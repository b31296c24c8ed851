"""Runs of consecutive samples, in scaled units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rlspi._validation import Array, Indices
from rlspi.task import Scaling

# A long run is thinned in pieces of this many rows.
PIECE = 512
# Where a slow response must be seen whole, a piece has this many rows, in this many blocks. One row
# in this many shows how its inputs move.
LONG_PIECE, BLOCKS, STRIDE = 2048, 8, 31
# In half-widths.
FARTHEST = 100.0


@dataclass(frozen=True, eq=False)
class Segments:
    """Row t holds what was measured, and the inputs applied after it.

    Attributes:
        positions: Of each row within its segment.
        weights: Of the step from each row, as a factor on its error.
        steps: The number of each row in the user's data.
    """

    outputs: Array
    inputs: Array
    positions: Indices
    weights: Array
    steps: Indices

    @classmethod
    def from_trials(cls, outputs: Sequence[Array], inputs: Sequence[Array]) -> Segments:
        positions = np.concatenate([np.arange(len(trial)) for trial in outputs])
        rows = np.arange(len(positions))
        return cls(np.vstack(outputs), np.vstack(inputs), positions, np.ones(len(rows)), rows)

    @classmethod
    def from_rows(cls, trials: Sequence[Array], outputs: int) -> Segments:
        """Each trial has that many columns of outputs, and then the inputs."""
        return cls.from_trials(
            [each[:, :outputs] for each in trials], [each[:, outputs:] for each in trials]
        )

    @classmethod
    def from_store(cls, rows: Array, states: int, middle: Array) -> Segments:
        """From rows (x, u, x', reward, step). `middle` is that of the bounds of (x, u)."""
        size = len(middle)
        z, after, steps = rows[:, :size], rows[:, size : size + states], rows[:, -1].astype(np.intp)
        last = breaks(rows, states)
        # The last step of a segment gives two rows: its own, and the state that it led to.
        source = np.repeat(np.arange(len(rows)), 1 + last)
        ends = np.flatnonzero(last) + np.arange(1, last.sum() + 1)
        z, steps = z[source], steps[source]
        z[ends, :states] = after[last]
        steps[ends] += 1
        starts = np.r_[0, ends + 1][:-1]
        positions = np.arange(len(z)) - np.repeat(starts, ends + 1 - starts)
        outputs, inputs = (np.ascontiguousarray(part) for part in np.split(z, [states], 1))
        return cls(outputs, inputs, positions, weights_within_bounds(z - middle), steps)

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def remaining(self) -> Indices:
        """How many rows of its segment follow each row."""
        start, stop = self.spans().T
        remaining: Indices = np.repeat(stop - start, stop - start) - 1 - self.positions
        return remaining

    def spans(self, skip: int = 0) -> Indices:
        """The (start, stop) of each segment without its first rows, if a step is left of it."""
        starts = np.flatnonzero(self.positions == 0)
        spans = np.stack([starts + skip, np.append(starts, len(self))[1:]], 1)
        kept: Indices = spans[spans[:, 1] - spans[:, 0] > (skip > 0)]
        return kept

    def origins(self, history: int = 0) -> Indices:
        """The rows that have a next one, and that many before them."""
        return np.flatnonzero((self.positions >= history) & (self.remaining > 0))

    def delayed(self, delays: Indices) -> Array:
        """The inputs as the plant feels them. Before a segment, its first ones stand in."""
        rows = np.arange(len(self))[:, None] - np.minimum(delays, self.positions[:, None])
        return np.take_along_axis(self.inputs, rows, 0)

    def scaled(self, scaling: Scaling) -> Segments:
        """From the user's units. Wild values are kept near enough for their powers to be finite."""
        z = scaling.to_scaled(np.hstack([self.outputs, self.inputs])).clip(-FARTHEST, FARTHEST)
        outputs, inputs = map(np.ascontiguousarray, np.split(z, [self.outputs.shape[1]], 1))
        weights = weights_within_bounds(z - scaling.box.mean(0))
        return Segments(outputs, inputs, self.positions, weights, self.steps)

    @cached_property
    def usual_length(self) -> int:
        """Half of the rows are in segments at least this long."""
        return int(np.median(self.positions + self.remaining)) + 1

    @cached_property
    def mean(self) -> Array:
        """Of the outputs and then the inputs."""
        return np.append(self.outputs.mean(0), self.inputs.mean(0))

    def subset(self, kept: Indices) -> Segments:
        """Those rows. A segment ends wherever one is left out."""
        follows = np.r_[False, np.diff(kept) == 1] & (self.positions[kept] > 0)
        rows = np.arange(len(kept))
        positions = rows - np.maximum.accumulate(np.where(follows, 0, rows))
        return Segments(
            self.outputs[kept], self.inputs[kept], positions, self.weights[kept], self.steps[kept]
        )

    def reversed(self) -> Segments:
        """Last row first."""
        return replace(self.subset(np.arange(len(self))[::-1]), positions=self.remaining[::-1])

    def thinned(self, most: int) -> Segments:
        """About `most` rows, in pieces taken evenly from all of them."""
        if len(self) <= most:
            return self
        length = min(PIECE, most // 4)
        piece = np.cumsum(self.positions % length == 0) - 1
        share = most / len(self)
        return self.subset(np.flatnonzero(np.floor((piece + 1) * share) > np.floor(piece * share)))

    def liveliest(self, most: int) -> Segments:
        """About `most` rows, in long pieces around the largest moves of the inputs and the outputs.

        A long log may be at rest but for a few steps, which pieces taken evenly would miss.
        """
        if len(self) <= most or self.usual_length < LONG_PIECE:
            return self.thinned(most)
        block, p = LONG_PIECE // BLOCKS, self.outputs.shape[1]
        count = len(self) // block
        rows = sliding_window_view(np.arange(count * block), LONG_PIECE)[::block, ::STRIDE]
        spreads = np.dstack([self.outputs[rows], self.inputs[rows]]).var(1)
        spreads /= spreads.max(0) + np.finfo(float).tiny
        is_whole = self.remaining[rows[:, 0]] >= LONG_PIECE - 1
        spreads = spreads[:, p:] * (spreads[:, :p].mean(1) * is_whole)[:, None]
        is_kept = np.zeros(count, bool)
        for turn in range(max(1, most // LONG_PIECE)):  # each input in turn chooses a piece
            first = int(spreads[:, turn % spreads.shape[1]].argmax())
            is_kept[first : first + BLOCKS] = True
            spreads[max(0, first - BLOCKS + 1) : first + BLOCKS] = -1
        return self.subset(np.flatnonzero(is_kept.repeat(block)))

    def coarser(self, rate: int, has_feedback: bool) -> Segments:
        """One row in `rate`, with the mean of the inputs from there to the next.

        Under feedback that mean would tell of the next reading's noise, so the row keeps its own.
        """
        starts = np.flatnonzero(self.positions % rate == 0)
        inputs = np.add.reduceat(self.inputs, starts) / np.diff(starts, append=len(self))[:, None]
        inputs, positions = (
            self.inputs[starts] if has_feedback else inputs,
            self.positions[starts] // rate,
        )
        return Segments(
            self.outputs[starts], inputs, positions, self.weights[starts], self.steps[starts]
        )


def breaks(rows: Array, states: int) -> NDArray[np.bool_]:
    """Which of the rows (x, u, x', reward, step) are the last of a segment."""
    last, after = np.ones(len(rows), bool), rows[:, -2 - states : -2]
    last[:-1] = (rows[1:, :states] != after[:-1]).any(1) | (np.diff(rows[:, -1]) != 1)
    return last


def weights_within_bounds(offsets: Array) -> Array:
    """Factors on the errors of samples, which fall beyond the bounds as they do in the sums."""
    far = np.ones(len(offsets))
    for column in offsets.T:
        far = np.maximum(far, np.abs(column))
    return 1 / np.square(far * far)
