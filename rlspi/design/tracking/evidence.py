"""From a loop's recorded rows to its models, or to what the rows lack."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.design.outcome import DesignError
from rlspi.design.tracking.branches import on_branch
from rlspi.design.tracking.present import Present
from rlspi.design.tracking.problem import LEAST_NOISE
from rlspi.errors import Cause
from rlspi.model.identification import TOP_DEGREE, DataError, identify_signals
from rlspi.model.model import Model
from rlspi.model.options import Options
from rlspi.tracking_task import TrackingTask

# Rows that are this many half-widths outside the bounds show a plant that is no part of the task,
# as a reactor that has ignited is, or else a code for a failed sensor. They would rule the fit.
OUTSIDE = 0.5
# So would this many rows that lead up to such an excursion, and this many that recover from it.
ONSET, AFTERMATH = 4, 64
# A loop shows its plant only if this share of each action's motion is not its feedback.
LEAST_INDEPENDENT = 0.02
# A linear model may stand in for a curved one only if its held-out fit is this good, or if its
# error is at most this many times the curved one's.
NEARLY_LINEAR, LOSS = 93.0, 1.5
# A fit of the free run may neglect the fast motion that feedback needs.
OPTIONS = Options(TOP_DEGREE, None, may_run_free=False, least_noise=LEAST_NOISE, with_halves=True)


@dataclass(frozen=True)
class Evidence:
    """`rows` are those within the task's bounds, and `note` says which were left out."""

    trials: list[Array]
    rows: Array
    note: str
    present: Present | None = None
    options: Options = OPTIONS

    @classmethod
    def of(
        cls,
        task: TrackingTask,
        rows: Array,
        firsts: Indices,
        names: list[str],
        present: Present | None = None,
    ) -> Evidence:
        rows, firsts = on_branch(task, rows, firsts)
        distance, note = np.abs(task.scaling.to_scaled(rows)), ""
        distance[:, np.flatnonzero(task.wraps)] = 0
        is_far, is_out = (distance.max(1, initial=0) > edge for edge in (1 + OUTSIDE, 1))
        is_dropped, trial = is_far.copy(), np.searchsorted(firsts, np.arange(len(rows)), "right")
        # A lone far row is a failed sensor. An excursion leaves the hidden states far out too.
        for row in np.flatnonzero(is_far & (np.convolve(np.r_[is_out, 0, 0], [1, 0, 1])[1:-3] > 0)):
            near = slice(max(row - ONSET, 0), row + AFTERMATH)
            is_dropped[near] |= trial[near] == trial[row]
        if count := int(is_dropped.sum()):
            first = int(is_far.argmax())
            i = int(distance[first].argmax())
            note = (
                f"{count:,} row{'s were' if count > 1 else ' was'} left out around values far "
                f"outside the bounds, first at sample {first:,}, where {names[i]} is "
                f"{rows[first, i]:.5g}."
            )
        dropped = np.flatnonzero(is_dropped)
        starts = np.union1d(firsts, np.r_[dropped, dropped + 1]).astype(np.intp)
        pieces = zip(np.split(rows, starts), np.split(is_dropped, starts), strict=True)
        trials = [piece for piece, gone in pieces if len(piece) > 1 and not gone.any()]
        kept = np.vstack([rows[:0], *trials])
        return cls(trials, kept, note, present)

    def likeliest(self) -> Evidence:
        """For a law that claims nothing: the best model and its ensemble, and no other."""
        return replace(self, options=replace(self.options, with_others=False))

    def signals(self, task: TrackingTask) -> dict[str, list[Array]]:
        ends = np.cumsum([0, task.n_outputs, task.n_actions, task.n_disturbances])
        return {
            role: [trial[:, ends[i] : ends[i + 1]] for trial in self.trials]
            for i, role in enumerate(("outputs", "actions", "disturbances"))
        }

    def models(self, task: TrackingTask, names: list[str]) -> Iterator[Model]:
        """The best first. Each is fitted only when it is asked for."""
        self._check_excitation(task, names)
        try:
            yield (best := identify_signals(self.signals(task), task.dt, names, self.options))
        except DataError as error:
            raise DesignError(error.cause, f"{error}.", action=error.action) from None
        # Curved terms may run away just beyond the data, where the plant does not.
        if not best.identified.system.is_linear:
            plain = identify_signals(
                self.signals(task), task.dt, names, replace(self.options, top_degree=1)
            )
            if plain.fit is not None and best.fit is not None:
                lost = LOSS * (100 - best.fit)
                if (plain.fit >= np.minimum(NEARLY_LINEAR, 100 - lost)).all():
                    yield plain

    def _check_excitation(self, task: TrackingTask, names: list[str]) -> None:
        if self.present is None or not self.trials:
            return
        p = task.n_outputs
        data = Segments.from_rows(self.trials, p)
        if (shares := self.present.independent_shares(data)).min() < LEAST_INDEPENDENT:
            raise DesignError(
                Cause.EXCITATION,
                "No excitation: the loop never left its set point, and its feedback explains "
                f"every move of {names[p + shares.argmin()]}. Such a log shows the controller, "
                "not the plant.",
                action=int(shares.argmin()),
            )
