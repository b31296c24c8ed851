"""Choose a model: candidates grow more complex for as long as the data bears that out.

1. A regression of each change in state on the readings. If it leaves next to nothing, the states
   are whole and clean, and it is the model.
2. The same without outliers, at lower degrees, and with ramps.
3. For rows in order: a coarser rate if that is likelier (`rates`), and then dead times, hidden
   states and loads (`survey`, `dynamics`), or an exact integrator (`integrator`).

The winner is fitted again on all the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rlspi._ext.gram import extent
from rlspi._validation import Array, Indices
from rlspi.data.segments import LONG_PIECE, Segments
from rlspi.model import integrator, rates, subspace
from rlspi.model.comparison import LEAD, Comparison
from rlspi.model.dynamics import Dynamics
from rlspi.model.identified import Identified
from rlspi.model.options import Options
from rlspi.model.regression import (
    LOCAL_DEGREE,
    Moments,
    Regression,
    choose_terms,
    local_terms,
    row_terms,
    transitions,
    without_outliers,
)
from rlspi.model.robust import are_inliers
from rlspi.model.survey import Survey
from rlspi.model.system import System
from rlspi.model.terms import Terms, monomials
from rlspi.model.validation import (
    CAUTION,
    HORIZON,
    LONG_HORIZON,
    PAIRS,
    STANDARD_ERRORS,
    HeldOut,
    Score,
    Validation,
    horizon_of,
)

# A regression that leaves less than this share of each change in state needs no alternative, and
# one that leaves less than this has no error worth an ensemble.
CLEAN, EXACT = 1e-3, 1e-8
# Candidates are compared on up to this many rows, or this many of long trials, and need this many.
SEARCH_ROWS, LONG_SEARCH_ROWS, LEAST_ROWS = 4096, 8192, 64
# Sums of over this many times as many rows are preferred to any model that is not clearly better.
MORE = 2
# A spike stands out from this many readings on each side of it.
NEAR = 2
# Long runs tell two models apart only if the better one follows them, with this fit.
FOLLOWS = 50.0
# A clean regression is validated on this many rows, with free runs of this many steps in all.
GLANCE_ROWS, GLANCE_WORK = 512, 512


def search(
    data: Segments, options: Options, summed: tuple[Regression, Array] | None = None
) -> Identified:
    """The best model of the rows. `summed` is a regression on more of them, with their box."""
    if summed is not None and (summed[0].unexplained < CLEAN or len(data.origins()) < LEAST_ROWS):
        return validated(*summed, data)
    found = _Search(data, options, summed).run()
    return found if options.with_others else replace(found, alternatives=(), halves=())


def unvalidated(fit: Regression, reach: Array) -> Identified:
    return _from_regression(fit, reach, None)


def validated(fit: Regression, reach: Array, data: Segments) -> Identified:
    """A regression as the model, with a glance at its held-out error."""
    model, data = _from_regression(fit, reach, None), data.thinned(GLANCE_ROWS)
    if len(data.origins()) < max(LEAST_ROWS, 2 * len(fit.terms)):
        return model
    split = HeldOut(data, 1, horizon_of(model.system), GLANCE_WORK)
    weights, used = (
        fit.refitted(*transitions(data, split.held)).weights,
        np.ones(data.outputs.shape, bool),
    )
    runs = split.free_runs(replace(model.system, weights=weights), data.outputs, used)
    return replace(model, validation=split.report(runs, used))


def _from_regression(fit: Regression, reach: Array, validation: Validation | None) -> Identified:
    errors = fit.errors(PAIRS) if fit.unexplained > EXACT else np.zeros((0, *fit.weights.shape))
    ensemble = fit.weights + STANDARD_ERRORS * np.concatenate([errors, -errors])
    hidden, spikes = np.zeros((0, 1 + len(fit.weights))), np.zeros(0, np.intp)
    return Identified(System.of(fit, reach), validation, ensemble, hidden, spikes)


@dataclass(frozen=True, eq=False)
class _Candidate:
    score: Score
    finish: Callable[[], Identified]


class _Search:
    def __init__(
        self, data: Segments, options: Options, summed: tuple[Regression, Array] | None
    ) -> None:
        is_long = data.usual_length >= LONG_PIECE
        self.everything, self.data = (
            data,
            data.liveliest(LONG_SEARCH_ROWS if is_long else SEARCH_ROWS),
        )
        self.options, self.summed = options, summed
        self.p, self.m = data.outputs.shape[1], data.inputs.shape[1]
        points, changes, weights = transitions(self.data)
        plain = row_terms(points, options.top_degree, None)
        first = choose_terms(Moments.of(plain, points, changes, weights), 1)
        self.inliers = without_outliers(first, points, changes, weights) > 0
        self.reach = extent(points, np.flatnonzero(self.inliers))
        self.first = first.refitted(points, changes, weights * self.inliers)

    def _spikes(self) -> Indices:
        """The rows that no fitted step leads to or from."""
        fitted = np.zeros(len(self.data), bool)
        rows = self.data.origins()[self.inliers]
        fitted[rows] = fitted[rows + 1] = True
        return np.flatnonzero(~fitted & (self.data.positions + self.data.remaining > 0))

    def _without_spikes(self, fit: Regression) -> Segments:
        """A sudden load is no spike: its readings go on from their neighbours, and stay."""
        data, outputs, spikes = self.data, self.data.outputs.copy(), self._spikes()
        for row in spikes:
            if data.positions[row]:
                point = np.r_[outputs[row - 1], data.inputs[row - 1]].clip(*self.reach)
                guess = outputs[row - 1] + fit(point)
                near = np.arange(-NEAR, NEAR + 1).clip(-data.positions[row], data.remaining[row])
                usual = np.median(data.outputs[row + near[near != 0]], 0)
                is_spike = 2 * np.abs(guess - usual) < np.abs(outputs[row] - usual)
                outputs[row] = np.where(is_spike, guess, outputs[row])
            elif row + 1 not in spikes:  # a spike in the second row leaves the first no step either
                outputs[row] = outputs[row + 1]
        return replace(data, outputs=outputs)

    def run(self) -> Identified:
        if (lags := subspace.history(self.data)) < 2:
            return self.regression(HeldOut(self.data, 1, 1))[0].finish()
        cleaned = self._without_spikes(self.first)
        if self.options.rate == 1 and not self.options.are_states:
            has_feedback = subspace.has_feedback(cleaned, lags)
            if (rate := rates.likeliest(cleaned, has_feedback)) > 1:
                rows = self.everything.coarser(rate, has_feedback)
                return rates.finer(search(rows, replace(self.options, rate=rate)), rate)
        survey = Survey(cleaned, self.first.terms, self.options)
        horizon = horizon_of(System.of(self.first, self.reach))
        on = Comparison(self.data, cleaned, self.reach, survey, horizon, self.options)
        best, fit = self.regression(on.split)
        if survey.is_plain and self._leaves_white_errors(fit):
            return best.finish()
        found = Dynamics(self.everything, on, fit.terms).search(best.score, best.finish)
        # The regression of a rate has no dead time, and long runs must judge it.
        is_long = self.data.usual_length > 2 * LONG_HORIZON
        if survey.integrates and is_long and survey.delays.max() < LEAD:
            return self._or_integrator(found, on.long_split)
        return found

    def regression(self, split: HeldOut) -> tuple[_Candidate, Regression]:
        """The best on those held-out rows."""
        self.split = split
        (best, fit), *others = self._regressions()
        for candidate, regression in others:
            if candidate.score.beats(best.score, CAUTION):
                best, fit = candidate, regression
        return best, fit

    def _or_integrator(self, found: Identified, split: HeldOut) -> Identified:
        """A pole that is only near 1 shows in long runs, and not one step ahead."""
        data, unit = integrator.rates_of(self.everything)
        zeros = None if self.options.zeros is None else np.append(0, self.options.zeros[1:])
        of_rate = _Search(data, replace(self.options, zeros=zeros), None)
        fitted = of_rate.regression(HeldOut(of_rate.data, 1, HORIZON))[0].finish()
        model = integrator.summed(fitted, unit, self.everything)
        ours, theirs = (split.runs_of((each.loaded or each).system) for each in (model, found))
        validation = split.report(ours, np.ones(split.data.outputs.shape, bool))
        is_better = split.score(None, ours).beats(split.score(None, theirs), CAUTION)
        if not is_better or validation.fit[0] < FOLLOWS:
            return found
        alternative = replace(found, alternatives=(), halves=(), loaded=None)
        return replace(
            model, validation=validation, alternatives=(alternative,), halves=found.halves
        )

    def _leaves_white_errors(self, fit: Regression) -> bool:
        """Sensor noise and hidden states would each let the past tell of its errors."""
        if fit.unexplained < CLEAN:
            return True
        (points, changes, weights), errors = transitions(self.data), 0 * self.data.outputs
        errors[self.data.origins() + 1] = (weights * self.inliers)[:, None] * (
            changes - fit(points)
        )
        lags = min(subspace.history(self.data), subspace.RECENT)
        return subspace.memory(self.data, errors, lags) < subspace.LEAST_MEMORY / len(errors.T)

    def _regressions(self) -> Iterator[tuple[_Candidate, Regression]]:
        points, changes, weights = transitions(self.data, self.split.held)
        has_more = self.summed is not None and self.summed[0].gram[0, 0] > MORE * len(points)
        if has_more:
            yield self._summed(None)
        terms = row_terms(points[self.inliers], self.options.top_degree, self.options.zeros)
        moments = Moments.of(terms, points, changes, weights * self.inliers)
        smooth = ~terms.has_ramp
        for allowed in (
            (terms.degrees <= 1) & smooth,
            (terms.degrees <= 3) & smooth,
            smooth,
            (terms.degrees <= 1) | ~smooth,
            ~smooth | smooth,
        ):
            fit = choose_terms(moments, 1, allowed)
            score, validation = self._score_regression(fit, self._spikes())
            yield (
                _Candidate(score, partial(self._finish_regression, fit, validation)),
                fit,
            )
        degree = max(self.options.top_degree, self.options.local_degree)
        if terms.degrees[smooth].max() < min(degree, LOCAL_DEGREE):

            def sums(terms: Terms, targets: slice) -> Moments:
                return Moments.of(terms, points, changes[:, targets], weights * self.inliers)

            fit = choose_terms(sums(local_terms(fit, sums, degree), slice(None)), 1)
            score, validation = self._score_regression(fit, self._spikes())
            yield _Candidate(score, partial(self._finish_regression, fit, validation)), fit
        if self.summed is not None and not has_more:
            every = monomials(self.p + self.m, self.options.top_degree)
            yield self._summed(choose_terms(Moments.of(every, points, changes, weights), 1))

    def _summed(self, stand_in: Regression | None) -> tuple[_Candidate, Regression]:
        """The regression on the sums. Its terms were chosen on the held-out rows too, so a stand-in
        is scored for it, unless those are few among its own."""
        assert self.summed is not None
        fit, reach = self.summed
        score, validation = self._score_regression(stand_in or fit, np.zeros(0, np.intp))
        return _Candidate(score, partial(_from_regression, fit, reach, validation)), fit

    def _score_regression(self, fit: Regression, spikes: Indices) -> tuple[Score, Validation]:
        (points, changes, _), outputs = transitions(self.data), self.data.outputs
        errors, used = np.zeros(outputs.shape), np.ones(outputs.shape, bool)
        errors[self.data.origins() + 1], used[spikes] = changes - fit(points), False
        runs = self.split.free_runs(System.of(fit, self.reach), outputs, used)
        return self.split.score(errors, runs), self.split.report(runs, used)

    def _finish_regression(self, fit: Regression, validation: Validation) -> Identified:
        points, changes, weights = transitions(self.everything)
        errors = weights[:, None] * (changes - fit(points))
        weights = weights * are_inliers(errors, weights)
        fit = choose_terms(Moments.of(fit.terms, points, changes, weights), 1)
        reach = extent(points, np.flatnonzero(weights))
        dropped = self.everything.steps[self.everything.origins()[weights == 0] + 1]
        # A spike spoils the step to it and the step from it, and counts once.
        spikes = dropped[~np.isin(dropped - 1, dropped)]
        return replace(_from_regression(fit, reach, validation), spikes=spikes)
