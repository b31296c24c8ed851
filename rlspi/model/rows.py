"""Trials laid out for the kernel that fits difference equations."""

import numpy as np

from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model.identified import LONGEST_DELAY
from rlspi.model.robust import NEGLIGIBLE
from rlspi.model.subspace import history

MOST_ORDER = 10
# A dead time is at most this share of a usual trial, or the response to it would seldom be seen.
# Nor is an order more than half of that.
DELAY_SHARE = 0.4
# In short trials it may be as long as leaves this many rows of the history that they have.
RESPONSE_ROWS = 3
# Among long trials, one of this many rows or fewer is not worth its time.
SHORTEST = 32
# A load can be told from a trial's starting state only in trials of this many rows.
LOAD_ROWS = 150
# The response to the impulse that stands for a noise floor is followed for up to this many rows.
IMPULSE_ROWS = 1024


class Rows:
    """The signals of `data` as the kernel reads them, with each trial's first row held before it.

    `features` are further functions of each row, which stand beside the constant. `floor` is
    a prior: the loss gains what white noise of that size on each sensor would add to it.

    Attributes:
        may_drift: Whether the trials are long enough to show a load.
        count: Of the rows that are fitted.
    """

    def __init__(
        self,
        data: Segments,
        features: Array | None = None,
        floor: Array | None = None,
        longest_delay: int = LONGEST_DELAY,
        most_order: int = MOST_ORDER,
    ) -> None:
        spans, self.outputs, self.inputs = data.spans(), data.outputs.shape[1], data.inputs.shape[1]
        lengths = spans[:, 1] - spans[:, 0]
        usual = data.usual_length
        self.longest_delay = min(
            longest_delay, max(int(DELAY_SHARE * usual), history(data) - RESPONSE_ROWS)
        )
        self.may_drift = usual >= LOAD_ROWS
        self.most_order = int(np.clip(DELAY_SHARE / 2 * usual, 1, most_order))
        spans = spans[lengths > np.clip(self.longest_delay, 1, SHORTEST) + 1]
        lengths, pad = spans[:, 1] - spans[:, 0], self.longest_delay + self.most_order + 1
        rows = np.concatenate([np.arange(start - pad, stop).clip(start) for start, stop in spans])
        more = data.inputs[:, :0] if features is None else features
        table = np.hstack([data.outputs, data.inputs, more, np.ones((len(data), 1))])[rows]
        self._spans = np.cumsum(lengths + pad)[:, None] - np.c_[lengths - 1, 0 * lengths]
        self.count = int((lengths - 1).sum())
        # White noise has the spectrum of an impulse: one for each output, in a trial of its own.
        length = min(usual, IMPULSE_ROWS) + pad
        impulses = np.zeros((0 if floor is None else self.outputs, pad + length, table.shape[1]))
        if floor is not None:
            impulses[:, 2 * pad, : self.outputs] = np.diag(floor) * self.count**0.5
        stops = len(table) + (pad + length) * np.arange(1, 1 + len(impulses))
        self._impulses = np.c_[stops - length, stops]
        self.levels = np.ascontiguousarray(np.vstack([table, *impulses]).T)
        self.changes = np.diff(self.levels, prepend=0)

    def spans(self, delay: int) -> Indices:
        """Without each trial's first rows, which answer inputs that were not recorded."""
        spans = self._spans + np.array([delay, 0])
        return np.concatenate([spans[spans[:, 0] < spans[:, 1]], self._impulses])

    def freedom(self, delay: int, memory: int) -> int:
        """The rows left by that dead time, and by a start of that many rows in each trial."""
        return int(np.maximum(self._spans[:, 1] - self._spans[:, 0] - delay - memory, 0).sum())

    def lucks(self, errors: Array, memory: int) -> Array:
        """For each dead time, how many times smaller these errors' variance is in the rows that it
        keeps.

        The first `memory` of those tell only of the start.
        """
        lengths = self._spans[:, 1] - self._spans[:, 0]
        places = np.arange(self.count) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        sums, counts = (
            np.bincount(places, each)[::-1].cumsum()[::-1]
            for each in (errors[: self.count] ** 2, None)
        )
        variances = np.pad(sums / counts, (0, memory), "edge")[memory:] + NEGLIGIBLE**2
        lucks: Array = variances[0] / variances
        return lucks
