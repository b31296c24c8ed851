"""From a loop's recorded rows to a model, or to what the rows lack."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rlspi._validation import Array, Indices
from rlspi.design.outcome import DesignError
from rlspi.model.identification import DataError, identify_signals
from rlspi.model.model import Model
from rlspi.tracking_task import TrackingTask

# Rows that are this many half-widths outside the bounds show a plant that is no part of the task,
# as a reactor that has ignited is, or else a code for a failed sensor. They would rule the fit.
OUTSIDE = 0.5
# So would this many rows that lead up to such an excursion, and this many that recover from it.
ONSET, AFTERMATH = 4, 64


@dataclass(frozen=True)
class Evidence:
    """`rows` are those within the task's bounds, and `note` says which were left out."""

    trials: list[Array]
    rows: Array
    note: str

    @classmethod
    def of(cls, task: TrackingTask, rows: Array, firsts: Indices, names: list[str]) -> Evidence:
        distance, note = np.abs(task.scaling.to_scaled(rows)), ""
        is_far, is_out = (distance.max(1, initial=0) > edge for edge in (1 + OUTSIDE, 1))
        is_dropped, trial = is_far.copy(), np.searchsorted(firsts, np.arange(len(rows)), "right")
        # A lone far row is a failed sensor. An excursion leaves the hidden states far out too.
        for row in np.flatnonzero(is_far & (np.convolve(np.r_[is_out, 0, 0], [1, 0, 1])[1:-3] > 0)):
            near = slice(max(row - ONSET, 0), row + AFTERMATH)
            is_dropped[near] |= trial[near] == trial[row]
        if count := int(is_dropped.sum()):
            row = int(is_far.argmax())
            i = int(distance[row].argmax())
            note = (
                f"{count:,} row{'s were' if count > 1 else ' was'} left out around values far "
                f"outside the bounds, first at sample {row:,}, where {names[i]} is "
                f"{rows[row, i]:.5g}."
            )
        dropped = np.flatnonzero(is_dropped)
        starts = np.union1d(firsts, np.r_[dropped, dropped + 1]).astype(np.intp)
        pieces = zip(np.split(rows, starts), np.split(is_dropped, starts), strict=True)
        trials = [piece for piece, gone in pieces if len(piece) > 1 and not gone.any()]
        return cls(trials, np.vstack([rows[:0], *trials]), note)

    def signals(self, task: TrackingTask) -> dict[str, list[Array]]:
        ends = np.cumsum([0, task.n_outputs, task.n_actions, task.n_disturbances])
        return {
            role: [trial[:, ends[i] : ends[i + 1]] for trial in self.trials]
            for i, role in enumerate(("outputs", "actions", "disturbances"))
        }

    def model(self, task: TrackingTask, names: list[str]) -> Model:
        try:
            return identify_signals(self.signals(task), task.dt, names)
        except DataError as error:
            raise DesignError(error.cause, f"{error}.") from None
