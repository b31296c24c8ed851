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


@dataclass(frozen=True)
class Evidence:
    """`rows` are those within the task's bounds, and `note` says which were left out."""

    trials: list[Array]
    rows: Array
    note: str

    @classmethod
    def of(cls, task: TrackingTask, rows: Array, firsts: Indices, names: list[str]) -> Evidence:
        is_far = np.abs(task.scaling.to_scaled(rows)) > 1 + OUTSIDE
        far, note = np.flatnonzero(is_far.any(1)), ""
        if len(far):
            i = int(is_far[far[0]].argmax())
            note = (
                f"{len(far):,} row{'s' * (len(far) > 1)} far outside the bounds "
                f"{'were' if len(far) > 1 else 'was'} left out, the first at sample {far[0]:,}, "
                f"where {names[i]} is {rows[far[0], i]:.5g}."
            )
        starts = np.union1d(firsts, np.r_[far, far + 1]).astype(np.intp)
        pieces = zip(np.split(rows, starts), np.split(is_far, starts), strict=True)
        trials = [piece for piece, outside in pieces if len(piece) > 1 and not outside.any()]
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
