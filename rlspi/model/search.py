"""Choose a model: candidates grow more complex for as long as their held-out error falls.

1. A regression of each change in state on the readings. If it leaves next to nothing, the states
   are whole and clean, and it is the model.
2. The same without outliers, at lower degrees, and with ramps.
3. For rows in order: the prediction-error method, with the dead times of a long ARX fit, and with
   ever more hidden states.
4. For a stable plant in open loop: the same, fitted to its free run.

The winner is fitted again on all the rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import log

import numpy as np

from rlspi._ext.doubling import radius
from rlspi._ext.gram import extent
from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model import extended, subspace
from rlspi.model.free_run import best_free_run, runs_soundly, with_corrections
from rlspi.model.growth import add_terms
from rlspi.model.identified import Identified
from rlspi.model.refine import (
    TOLERANCE,
    Estimate,
    Readings,
    refine,
    resampled,
    whitened,
)
from rlspi.model.regression import (
    LOCAL_DEGREE,
    Moments,
    Regression,
    choose_terms,
    local_terms,
    row_terms,
    without_outliers,
)
from rlspi.model.robust import NEGLIGIBLE, are_inliers
from rlspi.model.system import System, mean_slopes
from rlspi.model.terms import Terms, monomials
from rlspi.model.validation import HeldOut, Score, Validation

# A regression that leaves less than this share of each change in state needs no rival, and one
# that leaves less than this has no error worth an ensemble.
CLEAN, EXACT = 1e-3, 1e-8
# Candidates are compared on up to this many rows, and need at least this many.
SEARCH_ROWS, LEAST_ROWS = 4096, 64
# Sums of over this many times as many rows are preferred to any rival that is not clearly better.
MORE = 2
# A clean regression is validated on this many rows, with free runs of this many steps in all.
GLANCE_ROWS, GLANCE_WORK = 512, 512
# The last fit takes as many rows as keep its Jacobian to this many entries.
FINAL_WORK = 4_000_000
# A more complex candidate must win by this many standard errors.
CAUTION = 1.0
# Free runs last this long for a stable plant in open loop. Feedback makes the inputs tell of the
# noise, which long runs would reward, so then they last this long, or until errors grow this much.
LONG_HORIZON, HORIZON, GROWTH = 128, 16, 3.0
# Readings that give a segment's starting state, after its dead time.
LEAD = 3
# There are up to this many hidden states, or one for each output and input if that is more, but
# never more states than this in all. The search ends after this many orders without a gain.
MOST_HIDDEN, MOST_STATES, PATIENCE = 9, 24, 2
# It ends at once if the past tells under this share of the errors, and after one order if it tells
# under this share.
LEAST_MEMORY, STRONG_MEMORY = 0.03, 0.2
# Before any hidden state, that is asked of this many rows of the past.
RECENT = 4
# With more outputs than this, extended least squares stands in for the prediction-error method.
MANY_OUTPUTS = 8
# Curved terms are added in up to this many rounds, and for this many that gain nothing. A free run
# has few independent errors, so that further rounds would fit its held-out blocks by chance.
ROUNDS, FREE_RUN_ROUNDS, ROUND_PATIENCE = 4, 2, 2
# The ensemble has this many pairs of models, at this many standard errors.
PAIRS, STANDARD_ERRORS = 3, 1.75
# The curved terms that the search for dead times allows for.
MOST_CURVED = 24


@dataclass(frozen=True, eq=False)
class Options:
    """`zeros` is where the user's own zero of each variable lies, or None to allow no ramps.

    Terms in a few variables may reach `local_degree`, if that is above `top_degree`.
    """

    top_degree: int
    zeros: Array | None
    may_run_free: bool = True
    local_degree: int = 0


def search(
    data: Segments, options: Options, summed: tuple[Regression, Array] | None = None
) -> Identified:
    """The best model of the rows. `summed` is a regression on more of them, with their box."""
    if summed is not None and (summed[0].unexplained < CLEAN or len(data.origins()) < LEAST_ROWS):
        return validated(*summed, data)
    return _Search(data, options, summed).run()


def unvalidated(fit: Regression, reach: Array) -> Identified:
    return _from_regression(fit, reach, None)


def validated(fit: Regression, reach: Array, data: Segments) -> Identified:
    """A regression as the model, with a glance at its held-out error."""
    model, data = _from_regression(fit, reach, None), data.thinned(GLANCE_ROWS)
    if len(data.origins()) < max(LEAST_ROWS, 2 * len(fit.terms)):
        return model
    split = HeldOut(data, 1, _horizon(model.system), GLANCE_WORK)
    weights, used = (
        fit.refitted(*_transitions(data, split)).weights,
        np.ones(data.outputs.shape, bool),
    )
    runs = split.free_runs(replace(model.system, weights=weights), data.outputs, used)
    return replace(model, validation=split.report(runs, used))


def _transitions(data: Segments, split: HeldOut | None = None) -> tuple[Array, Array, Array]:
    """The points (x, u), the changes in state, and weights that are 0 where they are held out."""
    rows = data.origins()
    weights = data.weights[rows] * (1 if split is None else ~split.held[rows + 1])
    before = data.outputs[rows]
    return np.hstack([before, data.inputs[rows]]), data.outputs[rows + 1] - before, weights


def _as_system(fit: Regression, reach: Array) -> System:
    p = len(fit.weights)
    gain = np.eye(p) + fit.weights[:, 1 : 1 + p]
    delays = np.zeros(fit.terms.variables - p, np.intp)
    beyond = mean_slopes(fit.terms, fit.weights, fit.gram)
    return System(fit.terms, fit.weights, gain, delays, reach, beyond, fit.noise + NEGLIGIBLE**2)


def _from_regression(fit: Regression, reach: Array, validation: Validation | None) -> Identified:
    errors = fit.errors(PAIRS) if fit.unexplained > EXACT else np.zeros((0, *fit.weights.shape))
    ensemble = fit.weights + STANDARD_ERRORS * np.concatenate([errors, -errors])
    hidden, spikes = np.zeros((0, 1 + len(fit.weights))), np.zeros(0, np.intp)
    return Identified(_as_system(fit, reach), validation, ensemble, hidden, spikes)


def _horizon(system: System) -> int:
    growth = radius(system.a)
    return HORIZON if growth <= 1 else int(np.clip(log(GROWTH) / log(growth), 2, HORIZON))


@dataclass(frozen=True, eq=False)
class _Candidate:
    score: Score
    finish: Callable[[], Identified]


class _Search:
    def __init__(
        self, data: Segments, options: Options, summed: tuple[Regression, Array] | None
    ) -> None:
        self.everything, self.data = data, data.thinned(SEARCH_ROWS)
        self.options, self.summed = options, summed
        self.p, self.m = data.outputs.shape[1], data.inputs.shape[1]
        self.lags, self.has_many = subspace.history(self.data), self.p > MANY_OUTPUTS
        self.most_hidden = min(max(MOST_HIDDEN, self.p + self.m), MOST_STATES - self.p)
        self.refine = extended.refine if self.has_many else refine
        points, changes, weights = _transitions(self.data)
        plain = row_terms(points, options.top_degree, None)
        first = choose_terms(Moments.of(plain, points, changes, weights), 1)
        self.inliers = without_outliers(first, points, changes, weights) > 0
        self.reach = extent(points, np.flatnonzero(self.inliers))
        first = first.refitted(points, changes, weights * self.inliers)

        self.delays, self.is_open_loop = np.zeros(self.m, np.intp), False
        lead = horizon = 1
        if self.lags >= 2:
            self.cleaned = self._without_spikes(first)
            curved = first.terms.exponents[:, self.p :].sum(1) == 0
            curved = np.flatnonzero(curved & (first.terms.degrees > 1))[:MOST_CURVED]
            features = first.terms.features(np.hstack([self.cleaned.outputs, self.data.inputs]))
            self.delays = subspace.dead_times(self.cleaned, self.lags, features[:, curved])
            if options.may_run_free and not self.has_many:
                self.is_open_loop = not subspace.has_feedback(self.cleaned, self.lags)
            horizon = _horizon(_as_system(first, self.reach))
            lead = min(int(self.delays.max()) + LEAD, self.lags)
        self.lead, self.split = lead, HeldOut(self.data, lead, horizon)

    def _spikes(self) -> Indices:
        """The rows that no fitted step leads to or from."""
        fitted = np.zeros(len(self.data), bool)
        rows = self.data.origins()[self.inliers]
        fitted[rows] = fitted[rows + 1] = True
        return np.flatnonzero(~fitted & (self.data.positions + self.data.remaining > 0))

    def _without_spikes(self, fit: Regression) -> Segments:
        outputs, spikes = self.data.outputs.copy(), self._spikes()
        for row in spikes:
            if self.data.positions[row]:
                point = np.r_[outputs[row - 1], self.data.inputs[row - 1]].clip(*self.reach)
                outputs[row] = outputs[row - 1] + fit(point)
            elif row + 1 not in spikes:  # a spike in the second row leaves the first no step either
                outputs[row] = outputs[row + 1]
        return replace(self.data, outputs=outputs)

    def run(self) -> Identified:
        best, fit = None, None
        for candidate, regression in self._regressions():
            if best is None or candidate.score.beats(best.score, CAUTION):
                best, fit = candidate, regression
        assert best is not None
        assert fit is not None
        if self.lags < 2 or fit.unexplained < CLEAN or self._leaves_white_errors(fit):
            return best.finish()
        self.hints = fit.terms if self.has_many else fit.terms.subset(fit.terms.has_ramp)
        whole = self._linear_model(self._whole_state())
        score, estimate = self._state_space(whole)
        if self.is_open_loop and len(self.data) > LONG_HORIZON * len(self.data.spans()):
            better = best_free_run(estimate, whole, self.cleaned.outputs, self._score, self._grown)
            if better is not None:
                return self._finish_estimate(better, HeldOut(self.data, self.lead, LONG_HORIZON))
        if score.beats(best.score, CAUTION):
            return self._finish_estimate(estimate, self.split)
        return best.finish()

    def _leaves_white_errors(self, fit: Regression) -> bool:
        """Sensor noise, dead time and hidden states would each let the past tell of its errors."""
        if self.delays.any():
            return False
        (points, changes, weights), errors = _transitions(self.data), 0 * self.data.outputs
        errors[self.data.origins() + 1] = (weights * self.inliers)[:, None] * (
            changes - fit(points)
        )
        return subspace.memory(self.data, errors, min(self.lags, RECENT)) < LEAST_MEMORY / len(
            errors.T
        )

    def _regressions(self) -> Iterator[tuple[_Candidate, Regression]]:
        points, changes, weights = _transitions(self.data, self.split)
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
        (points, changes, _), outputs = _transitions(self.data), self.data.outputs
        errors, used = np.zeros(outputs.shape), np.ones(outputs.shape, bool)
        errors[self.data.origins() + 1], used[spikes] = changes - fit(points), False
        runs = self.split.free_runs(_as_system(fit, self.reach), outputs, used)
        return self.split.score(errors, runs), self.split.report(runs, used)

    def _finish_regression(self, fit: Regression, validation: Validation) -> Identified:
        points, changes, weights = _transitions(self.everything)
        errors = weights[:, None] * (changes - fit(points))
        weights = weights * are_inliers(errors, weights)
        fit = choose_terms(Moments.of(fit.terms, points, changes, weights), 1)
        reach = extent(points, np.flatnonzero(weights))
        dropped = self.everything.steps[self.everything.origins()[weights == 0] + 1]
        # A spike spoils the step to it and the step from it, and counts once.
        spikes = dropped[~np.isin(dropped - 1, dropped)]
        return replace(_from_regression(fit, reach, validation), spikes=spikes)

    def _score(self, estimate: Estimate) -> Score:
        if estimate.is_corrected:
            runs = self.split.free_runs(estimate.system, estimate.states, estimate.used)
            return self.split.score(estimate.errors, runs)
        score = self.split.score(estimate.errors)
        return score if runs_soundly(estimate.system, self.data) else replace(score, value=np.inf)

    def _grown(self, estimate: Estimate, caution: float) -> tuple[Score, Estimate]:
        """With as many rounds of curved terms as pay."""
        if self.has_many:
            curved = extended.refine(estimate, self.hints)
            return self._score(curved), curved
        best = latest = estimate
        score, stale = self._score(best), 0
        rounds = ROUNDS if estimate.is_corrected else FREE_RUN_ROUNDS
        for _ in range(rounds if self.options.top_degree > 1 else 0):
            if stale == ROUND_PATIENCE:
                break
            if (larger := add_terms(latest, self.options.top_degree, self.hints)) is None:
                break
            latest, stale = refine(larger), stale + 1
            if (tried := self._score(latest)).beats(score, caution):
                score, best, stale = tried, latest, 0
        return score, best

    def _linear_model(self, guess: System) -> Estimate:
        free = np.ones((guess.order, len(guess.terms) + self.p), bool)
        return whitened(self.refine(Estimate(guess.stabilised(), self._readings, free)))

    @cached_property
    def _readings(self) -> Readings:
        return Readings.of(
            self.data, self.delays, self.cleaned.outputs, self.reach, self.split.held
        )

    @cached_property
    def _subspace(self) -> subspace.Subspace:
        return subspace.Subspace(self.cleaned, self.delays, self.lags, self.most_hidden)

    def _whole_state(self) -> System:
        delays = self.delays
        data = replace(self.cleaned, inputs=self.cleaned.delayed(delays))
        points, changes, weights = _transitions(data)
        weights *= data.positions[data.origins()] >= delays.max()
        fit = choose_terms(Moments.of(monomials(self.p + self.m, 1), points, changes, weights), 1)
        return replace(_as_system(fit, self.reach), delays=delays)

    def _state_space(self, whole: Estimate) -> tuple[Score, Estimate]:
        (score, best), plain, stale = self._grown(whole, CAUTION), whole, 0
        # Once curved terms have failed to pay with hidden states, only the winner tries them again.
        may_curve = is_grown = True
        for order in range(self.p + 1, self.p + self.most_hidden + 1):
            if not stale:
                errors = best.errors * best.weighing.weights * best.used
                memory = subspace.memory(self.data, errors, self.lags)
            if memory < LEAST_MEMORY or stale >= (PATIENCE if memory > STRONG_MEMORY else 1):
                break
            if order > self._subspace.rank:
                break
            linear = self._linear_model(self._subspace.system(order))
            if linear.deviance > plain.deviance - TOLERANCE:
                stale += 1  # its new state fits nothing, or the search has lost its way
                continue
            found, estimate = (
                self._grown(linear, CAUTION) if may_curve else (self._score(linear), linear)
            )
            stale += 1
            if found.beats(score, CAUTION) and estimate.criterion < best.criterion:
                score, best, plain, stale, is_grown = found, estimate, linear, 0, may_curve
            may_curve = estimate is not linear or best.system.degree > 1
        return (score, best) if is_grown else self._grown(best, CAUTION)

    def _finish_estimate(self, trained: Estimate, split: HeldOut) -> Identified:
        is_free_run, system = not trained.is_corrected, trained.system
        tested = with_corrections(trained) if is_free_run else trained
        validation = split.report(
            split.free_runs(tested.system, tested.states, tested.used), tested.used
        )
        rows = FINAL_WORK // (self.p * (int(trained.free.sum()) + system.order))
        data = self.everything.thinned(rows) if rows > SEARCH_ROWS else self.data
        guesses = self.cleaned.outputs if data is self.data else data.outputs
        final = self.refine(
            trained.reweighed(Readings.of(data, system.delays, guesses, self.reach))
        )
        if is_free_run and not runs_soundly(final.system, self.data):
            final = trained
        draw = extended.resampled if self.has_many else resampled
        ensemble = draw(final, PAIRS, STANDARD_ERRORS)
        final = with_corrections(final) if is_free_run else final
        rows, states = final.readings.rows, final.states[final.readings.rows]
        hidden = np.linalg.lstsq(
            np.c_[np.ones(len(rows)), states[:, : self.p]], states[:, self.p :]
        )
        spikes = data.steps[rows[~final.used[rows].all(1)]]
        return Identified(
            final.system, validation, ensemble, np.asarray(hidden[0].T, np.float64), spikes
        )
