"""Where models with states compete: the same rows to fit, and the same ones held out."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlspi._validation import Array, Indices
from rlspi.data.segments import Segments
from rlspi.model import extended, subspace
from rlspi.model.free_run import runs_soundly
from rlspi.model.growth import add_terms
from rlspi.model.options import Options
from rlspi.model.realisation import realised
from rlspi.model.refine import Estimate, Readings, refine, whitened
from rlspi.model.regression import Moments, choose_terms, transitions
from rlspi.model.structures import Fit
from rlspi.model.survey import Survey
from rlspi.model.system import System
from rlspi.model.terms import Terms, monomials
from rlspi.model.validation import CAUTION, LONG_HORIZON, HeldOut, Score

# Readings that give a segment's starting state, after its dead time.
LEAD = 3
# With more outputs than this, extended least squares stands in for the prediction-error method.
MANY_OUTPUTS = 8
# Curved terms are added in up to this many rounds, and for this many that gain nothing. A free run
# has few independent errors, so that further rounds would fit its held-out blocks by chance.
ROUNDS, FREE_RUN_ROUNDS, ROUND_PATIENCE = 4, 2, 2

type Scored = tuple[Score, Estimate]


@dataclass(frozen=True, eq=False)
class Comparison:
    """`cleaned` is `data` without its spikes, `reach` its box, and `horizon` that of its runs."""

    data: Segments
    cleaned: Segments
    reach: Array
    survey: Survey
    horizon: int
    options: Options

    @cached_property
    def lead(self) -> int:
        most = max(subspace.history(self.data), self.data.usual_length // 2)
        return min(self.survey.longest_delay + LEAD, most)

    @cached_property
    def split(self) -> HeldOut:
        return HeldOut(self.data, self.lead, self.horizon, least_noise=self.options.least_noise)

    @cached_property
    def long_split(self) -> HeldOut:
        return HeldOut(self.data, self.lead, LONG_HORIZON, least_noise=self.options.least_noise)

    @property
    def has_many(self) -> bool:
        return len(self.data.outputs.T) > MANY_OUTPUTS

    def refine(self, estimate: Estimate) -> Estimate:
        return extended.refine(estimate) if self.has_many else refine(estimate)

    def refitted(self, estimate: Estimate, data: Segments) -> Estimate:
        """On all of those rows, with none held out."""
        guesses = (self.cleaned if data is self.data else data).outputs
        readings = Readings.of(
            data, estimate.system.delays, guesses, self.reach, floor=self.survey.floor
        )
        return self.refine(estimate.reweighed(readings))

    def readings(self, delays: Indices, skip: int = 0) -> Readings:
        held, floor = self.split.held, self.survey.floor
        return Readings.of(self.data, delays, self.cleaned.outputs, self.reach, held, skip, floor)

    def linear(self, guess: System, is_canonical: bool = False) -> Estimate:
        """The best near a guess. The states of a canonical form are nearly the same, until
        whitened."""
        (n, p), own = guess.gain.shape, guess.order - guess.loads
        free = np.ones((n, len(guess.terms) + p), bool)
        free[own:, :-p] = free[:, 1 + own : 1 + n] = False
        start = Estimate(guess.stabilised(), self.readings(guess.delays), free)
        return whitened(self.refine(whitened(start) if is_canonical else start))

    def realised(self, fits: list[Fit]) -> Estimate:
        return self.linear(realised(fits, self.survey.data), is_canonical=True)

    def sparse(self, form: System) -> Estimate:
        """The best with the zeros of that observer form, and its chains of states."""
        (n, p), own = form.gain.shape, form.order - form.loads
        free = np.hstack([form.weights, form.gain]) != 0
        free[:, 1 + p : 1 + n] = free[own:, :-p] = False
        return self.refine(Estimate(form.stabilised(), self.readings(form.delays), free))

    def whole_state(self, delays: Indices) -> Estimate:
        """The linear model with no hidden state."""
        data = replace(self.cleaned, inputs=self.cleaned.delayed(delays))
        points, changes, weights = transitions(data)
        weights *= data.positions[data.origins()] >= delays.max()
        fit = choose_terms(Moments.of(monomials(points.shape[1], 1), points, changes, weights), 1)
        return self.linear(replace(System.of(fit, self.reach), delays=delays))

    def score(self, estimate: Estimate) -> Score:
        if estimate.is_corrected:
            runs = self.split.free_runs(estimate.system, estimate.states, estimate.used)
            return self.split.score(estimate.errors, runs)
        score = self.split.score(estimate.errors)
        return score if runs_soundly(estimate.system, self.data) else replace(score, value=np.inf)

    def grown(self, hints: Terms, estimate: Estimate, caution: float = CAUTION) -> Scored:
        """With as many rounds of curved terms as pay. `hints` are those of a regression."""
        if self.has_many:
            curved = extended.refine(estimate, hints)
            return self.score(curved), curved
        best = latest = estimate
        plain = score = self.score(best)
        rounds, stale = ROUNDS if estimate.is_corrected else FREE_RUN_ROUNDS, 0
        # A loop's log has a few upsets, to which curved terms would bend at the cost of the rest.
        has_upsets = estimate.is_corrected and (self.survey.has_load or self.survey.is_loop)
        ramps = hints.subset(hints.has_ramp)
        for _ in range(rounds if self.options.top_degree > 1 else 0):
            if stale == ROUND_PATIENCE:
                break
            if (larger := add_terms(latest, self.options.top_degree, ramps)) is None:
                break
            latest, stale = refine(larger), stale + 1
            tried = self.score(latest)
            if tried.beats(score, caution) and (not has_upsets or tried.usually_beats(plain)):
                score, best, stale = tried, latest, 0
        return score, best


def beats(other: Scored, best: Scored) -> bool:
    """It must be the likelier, and clearly better on the held-out rows."""
    return other[0].beats(best[0], CAUTION) and other[1].criterion < best[1].criterion
