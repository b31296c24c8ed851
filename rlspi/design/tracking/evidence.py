"""From a loop's recorded rows to a model, or to what the rows lack."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.design.outcome import DesignError
from rlspi.errors import Cause
from rlspi.model import subspace
from rlspi.model.identification import DataError, identify_signals
from rlspi.model.model import Model
from rlspi.model.search import HORIZON, SEARCH_ROWS
from rlspi.tracking_task import TrackingTask

# Rows that are this many half-widths outside the bounds show a plant that is no part of the task,
# as a reactor that has ignited is, or else a code for a failed sensor. They would rule the fit.
OUTSIDE = 0.5
# So would this many rows that lead up to such an excursion, and this many that recover from it.
ONSET, AFTERMATH = 4, 64
# Readings are given at least this much noise, as a share of their half-range. From a simulator's
# exact ones the model would gain states for motion that is far too small to matter.
LEAST_NOISE = 1e-3
# A model misses something if an ARX fit with this many lags has an error this many times smaller.
# That matters unless its held-out fit is this good, in %.
LAGS, MISFIT, GOOD_FIT = 10, 1.2, 90.0
# A linear model may stand in for a curved one only if its held-out fit is this good, or if its
# error is at most this many times that of a good one.
NEARLY_LINEAR, LOSS = 93.0, 1.5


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
        return cls(_blurred(trials, kept, task.n_outputs), kept, note)

    def signals(self, task: TrackingTask) -> dict[str, list[Array]]:
        ends = np.cumsum([0, task.n_outputs, task.n_actions, task.n_disturbances])
        return {
            role: [trial[:, ends[i] : ends[i + 1]] for trial in self.trials]
            for i, role in enumerate(("outputs", "actions", "disturbances"))
        }

    def models(self, task: TrackingTask, names: list[str]) -> Iterator[Model]:
        """The best first. Each is fitted only when it is asked for."""
        fitted = partial(identify_signals, self.signals(task), task.dt, names)
        try:
            models = [fitted()]
        except DataError as error:
            raise DesignError(error.cause, f"{error}.") from None
        # A fit of the free run may neglect the fast motion that feedback needs.
        checked = models[0].identified.validation
        if checked and checked.horizon > HORIZON and self.misfit(task, models[0]).max() > MISFIT:
            models.append(fitted(may_run_free=False))
            models.sort(key=lambda each: self.misfit(task, each).max())
        yield from models
        # Curved terms may run away just beyond the data, where the plant does not.
        if any(model.identified.system.degree > 1 for model in models):
            plain = fitted(may_run_free=False, is_linear=True)
            if plain.fit is not None and (best := models[0].fit) is not None:
                lost = LOSS * (100 - np.maximum(best, GOOD_FIT))
                if (plain.fit >= np.minimum(NEARLY_LINEAR, 100 - lost)).all():
                    yield plain

    def _arx(self, task: TrackingTask, model: Model) -> tuple[Array, Array]:
        """The slopes of a plain ARX fit, and each output's error one step ahead over its own."""
        data = _segments(self.trials, task.n_outputs).scaled(model.scaling)
        system = model.identified.system
        lags = int(np.clip(subspace.history(data) - system.delays.max(), 1, LAGS))
        slopes, left = subspace.arx(data, system.delays, lags)
        return slopes, np.sqrt(system.noise / left)

    def misfit(self, task: TrackingTask, model: Model) -> Array:
        return self._arx(task, model)[1]

    def checked_rival(self, task: TrackingTask, model: Model) -> Array | None:
        """The ARX fit, if it is nearly as good. Where the data is silent, as on fast motion under
        smooth actions, the model's own form decides its answer, and its ensemble agrees with it.

        If it is far better, the model lacks part of the dynamics, which no ensemble can show.
        """
        (slopes, misfit), fit = self._arx(task, model), model.fit
        if fit is not None and (is_poor := (misfit > MISFIT) & (fit < GOOD_FIT)).any():
            i = int(is_poor.argmax())
            raise DesignError(
                Cause.MISFIT,
                f"The best model found misses part of the dynamics of {model.names[i]}: its "
                f"held-out fit is {fit[i]:.0f}%, and its error {misfit[i]:.1f} times what the "
                "latest rows leave open. Record for longer, with dither on the actions.",
            )
        return slopes if misfit.min() * MISFIT > 1 else None


def _segments(trials: list[Array], p: int) -> Segments:
    parts = [np.split(trial, [p], 1) for trial in trials]
    return Segments.from_trials(*zip(*parts, strict=True)).thinned(SEARCH_ROWS)


def _blurred(trials: list[Array], rows: Array, p: int) -> list[Array]:
    if not trials:
        return trials
    mean = rows.mean(0)
    data = _segments([trial - mean for trial in trials], p)
    if (lags := min(subspace.history(data), LAGS)) < 1:
        return trials
    half = np.ptp(rows, axis=0) / 2 + np.finfo(float).tiny
    data = replace(data, outputs=data.outputs / half[:p], inputs=data.inputs / half[p:])
    left = subspace.arx(data, np.zeros(len(half) - p, np.intp), lags)[1]
    size, rng = np.zeros(len(half)), np.random.default_rng(0)
    size[:p] = half[:p] * np.sqrt(np.maximum(LEAST_NOISE**2 - left, 0))
    return [trial + size * rng.standard_normal(trial.shape) for trial in trials]
